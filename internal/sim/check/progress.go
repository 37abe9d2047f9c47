package check

import (
	"cmp"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	"github.com/fedrelay/fedrelay/relay/apiv1"
)

// checkProgress demands that no replica shows less of a key than it once did.
func (r *replicas) checkProgress(key string) {
	all := r.sightings[key]
	slices.SortFunc(all, func(a, b sighting) int { return cmp.Compare(a.end, b.end) })
	// Of the sightings of one state between two rollbacks, the first binds most.
	type stretch struct {
		state
		relay     string
		kind      sightingKind
		rollbacks int
	}
	seen, floors := map[stretch]bool{}, map[string][]sighting{}
	for _, now := range all {
		for _, then := range floors[now.relay] {
			if now.kind == confirmed || then.end > now.start || !now.before(then.state) {
				continue
			}
			if rule := r.breach(key, then, now); rule != "" {
				r.report("P4", rule, "%s had %s in %s at %v by #%d, and #%d shows %v", now.relay, key, r.name, then.state, then.end, now.end, now.state)
				return
			}
		}
		s := stretch{now.state, now.relay, now.kind, len(r.between(now.relay, 0, now.end, rolledBack))}
		if now.kind != mirrored && !seen[s] {
			seen[s], floors[now.relay] = true, append(floors[now.relay], now)
		}
	}
}

// breach names the rule that a step back breaks, or is empty if a rollback
// explains it.
func (r *replicas) breach(key string, then, now sighting) string {
	rule := "went back"
	if now.ended() < then.ended() {
		rule = "resurrected"
	}
	rollbacks := r.undoing(now.relay, then.start, then.end, now.end)
	ledgerKept := !slices.ContainsFunc(rollbacks, func(f fault) bool { return f.Ledger })
	switch {
	case len(rollbacks) == 0, ledgerKept && rule == "resurrected":
		return rule
	case now.kind != deleting && len(rollbacks) == 1 && r.mustRecover(key, then, rollbacks[0], now):
		return rule
	default:
		return ""
	}
}

// mustRecover reports whether a replica knew that it was rolled back, and so had
// to wait for a member that could give back what it had shown.
func (r *replicas) mustRecover(key string, then sighting, f fault, now sighting) bool {
	knew := f.Announced || f.To == 0 && r.noticed(f) || (!f.Ledger && f.store == "" && then.end < f.at && r.marked(f.relay, then.start, then.end))
	forced := slices.ContainsFunc(r.calls, func(c *call) bool {
		_, forces := c.req.(*apiv1.RecoverCollectionRequest)
		return forces && c.relay == f.relay && f.at < c.end && c.start < now.end
	})
	if !knew || forced || r.elapsed(f.at, now.end) >= r.RecoveryTimeout {
		return false
	}
	soleAuthor := r.mayWrite(f.relay, key) && (r.Owned || len(r.Writers) == 1)
	return slices.ContainsFunc(r.sightings[key], func(s sighting) bool {
		return s.relay != f.relay && s.relay != r.Usurper && s.kind != mirrored && s.end < f.at && !s.before(then.state) &&
			(soleAuthor || r.mayWrite(s.relay, key)) && !r.wasRolledBack(s.relay, s.start, now.end)
	})
}

// checkConvergence compares what the members showed in the audit.
func (r *replicas) checkConvergence() {
	feeds, lists := map[string]map[string]*apiv1.Record{}, map[string]map[string]*apiv1.Record{}
	for _, c := range r.calls {
		if c.start < r.audited {
			continue
		}
		switch res := c.res.(type) {
		case *apiv1.ChangesResponse:
			collect(feeds, c)
		case *apiv1.ListResponse:
			collect(lists, c)
		case *apiv1.VerifyCollectionResponse:
			r.checkProof(c, res.GetEqual())
		}
	}
	members := r.members()
	for _, member := range members {
		live := maps.Clone(feeds[member])
		maps.DeleteFunc(live, func(_ string, record *apiv1.Record) bool { return record.GetDeleted() })
		r.checkEqual(members[0], feeds[members[0]], member, feeds[member])
		r.checkEqual(member+"'s Changes", live, "its List", lists[member])
		for _, status := range r.final[member].GetCollections() {
			if status.GetName() == r.name && (int(status.GetRecords()) != len(live) || int(status.GetTombstones()) != len(feeds[member])-len(live)) {
				r.report("P5", "miscounted", "%s holds %d records of %d keys in %s, and its status says %v", member, len(live), len(feeds[member]), r.name, status)
			}
		}
	}
	for _, record := range feeds[r.Usurper] {
		if record.GetOrigin() == r.Usurper {
			r.checkUsurperNoticed()
			break
		}
	}
}

func collect(by map[string]map[string]*apiv1.Record, c *call) {
	if by[c.relay] == nil {
		by[c.relay] = map[string]*apiv1.Record{}
	}
	for _, record := range recordsIn(c) {
		if record = proto.CloneOf(record); record.GetDeleted() {
			record.Key = "" // Each replica forgets it in its own time.
		}
		by[c.relay][string(record.GetKeyId())] = record
	}
}

func (r *replicas) checkEqual(here string, these map[string]*apiv1.Record, there string, those map[string]*apiv1.Record) {
	for _, id := range slices.Concat(slices.Collect(maps.Keys(these)), slices.Collect(maps.Keys(those))) {
		if !proto.Equal(these[id], those[id]) {
			r.report("P5", "diverged", "%s in %s: %s has {%v}, and %s has {%v}", r.keys[id], r.name, here, these[id], there, those[id])
			return
		}
	}
}

func (r *replicas) checkProof(c *call, proven []string) {
	for _, member := range r.members() {
		if member != c.relay && !slices.Contains(proven, member) {
			r.report("P5", "unproven", "#%d: %s cannot show that %s has all of %s", c.end, c.relay, member, r.name)
		}
	}
}

func (r *replicas) checkUsurperNoticed() {
	for _, member := range r.members() {
		if !r.wasRolledBack(member, 0, never) && !r.told(incident{member, "unauthorized", "collections/" + r.name}, 0) {
			r.report("P6", "silent refusal", "%s wrote to %s without authority, and %s has no incident about it", r.Usurper, r.name, member)
		}
	}
}
