package check

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"github.com/fedrelay/fedrelay/relay/apiv1"
)

// state is how far a key has got. The zero value is an unknown key.
type state struct {
	generation uint64
	deleted    bool
	version    uint64
}

func stateIn(r *apiv1.Record) state { return state{r.GetGeneration(), r.GetDeleted(), r.GetVersion()} }

func (s state) String() string {
	return fmt.Sprintf("generation %d version %d (deleted: %t)", s.generation, s.version, s.deleted)
}

// ended returns how many of the key's lives are over.
func (s state) ended() uint64 {
	if s.deleted {
		return s.generation
	}
	return max(s.generation, 1) - 1
}

func (s state) before(other state) bool {
	return cmp.Or(cmp.Compare(s.generation, other.generation), cmp.Compare(s.ended(), other.ended()), cmp.Compare(s.version, other.version)) < 0
}

// sighting says that a replica held a key in some state between two moments.
type sighting struct {
	state
	relay      string
	start, end Moment
	kind       sightingKind
}

type sightingKind int

const (
	shown sightingKind = iota
	// deleting is the result of a delete, which a recovering replica gives too.
	deleting
	// confirmed is only the least that the replica held.
	confirmed
	// mirrored is what a consumer of Changes has, and must be no less.
	mirrored
)

// authored is a mutation that a domain with authority made, or may have.
type authored struct {
	*apiv1.Mutation
	*call
}

// replicas is the history of one collection.
type replicas struct {
	*judge
	Collection
	name      string
	calls     []*call
	keys      map[string]string // by key id
	mutations map[string][]authored
	sightings map[string][]sighting // by key
}

func (j *judge) records(name string, c Collection) {
	r := &replicas{
		judge: j, Collection: c, name: name,
		keys: map[string]string{}, mutations: map[string][]authored{}, sightings: map[string][]sighting{},
	}
	for _, c := range j.calls {
		if req, ok := c.req.(interface{ GetCollection() string }); ok && req.GetCollection() == name {
			r.calls = append(r.calls, c)
		}
	}
	r.gatherWrites()
	r.gatherReads()
	r.gatherConfirmations()
	for key := range r.sightings {
		r.checkProgress(key)
	}
	r.checkConvergence()
}

// recordsIn returns the records that a read showed.
func recordsIn(c *call) (records []*apiv1.Record) {
	switch res := c.res.(type) {
	case *apiv1.GetResponse:
		records = append(records, res.GetRecord())
	case *apiv1.ListResponse:
		records = res.GetRecords()
	case *apiv1.ChangesResponse:
		for _, change := range res.GetChanges() {
			records = append(records, change.GetRecord())
		}
	}
	return records
}

func (r *replicas) gatherWrites() {
	operations := map[[2]string]*call{} // the first call with each id, by relay
	answered := map[*call]*call{}       // and the first of them to get a response
	for _, c := range r.calls {
		req, ok := c.req.(*apiv1.WriteRequest)
		if !ok || c.refusal != nil || c.relay == r.Usurper {
			continue
		}
		first := cmp.Or(operations[[2]string{c.relay, req.GetOperationId()}], c)
		operations[[2]string{c.relay, req.GetOperationId()}] = first
		for _, m := range req.GetMutations() {
			if r.mayWrite(c.relay, m.GetKey()) {
				r.mutations[m.GetKey()] = append(r.mutations[m.GetKey()], authored{m, c})
			} else if c.res != nil {
				r.report("P6", "admitted", "#%d: %s wrote %s in %s, which is not its to write", c.end, c.relay, m.GetKey(), r.name)
			}
		}
		if res, ok := c.res.(*apiv1.WriteResponse); ok {
			answered[first] = cmp.Or(answered[first], c)
			r.gatherResults(first, answered[first], c, res.GetRecords())
		}
	}
}

// gatherResults takes the response to a write. If that was a repetition, it
// tells of any moment since the first call.
func (r *replicas) gatherResults(first, answered, c *call, results []*apiv1.Record) {
	req, _ := c.req.(*apiv1.WriteRequest)
	original, _ := answered.res.(*apiv1.WriteResponse)
	remembered := !r.wasRolledBack(c.relay, first.start, c.end) && r.drift(first.start, c.end, c.relay) < r.settings.DedupWindow
	for i, m := range req.GetMutations() {
		got, generation, kind := stateIn(results[i]), max(m.GetGeneration(), 1), shown
		if m.GetDelete() {
			kind = deleting
		}
		switch {
		case m.GetDelete() && got.ended() < generation, !m.GetDelete() && (got.deleted || got.generation != generation):
			r.report("P4", "no effect", "#%d: mutation %d succeeded, and left %s at %v", c.end, i, m.GetKey(), got)
		case remembered && got != stateIn(original.GetRecords()[i]):
			r.report("P1", "applied twice", "#%d repeats the operation of #%d, with another result", c.end, answered.end)
		}
		r.keys[string(results[i].GetKeyId())] = m.GetKey()
		r.sightings[m.GetKey()] = append(r.sightings[m.GetKey()], sighting{got, c.relay, first.start, c.end, kind})
	}
}

func (r *replicas) gatherReads() {
	for _, c := range r.calls {
		for _, record := range recordsIn(c) {
			if record.GetKey() != "" {
				r.keys[string(record.GetKeyId())] = record.GetKey()
			}
		}
	}
	mirrors := map[[2]string]map[string]state{} // by relay and cursor, then key id
	for _, c := range r.calls {
		if c.relay == r.Usurper {
			continue
		}
		see := func(key string, s state, kind sightingKind) {
			r.sightings[key] = append(r.sightings[key], sighting{s, c.relay, c.start, c.end, kind})
		}
		for _, record := range recordsIn(c) {
			// Only a tombstone can lack a name, and only if no call gave it.
			if key, ok := r.keys[string(record.GetKeyId())]; ok {
				r.checkAuthor(c, key, record)
				see(key, stateIn(record), shown)
			}
		}
		switch req := c.req.(type) {
		case *apiv1.GetRequest:
			if reason := c.refusal.GetReason(); reason == "NOT_FOUND" || reason == "DELETED" {
				s := state{c.refusal.GetGeneration(), reason == "DELETED", c.refusal.GetVersion()}
				r.checkDeleter(c, req.GetKey(), s)
				see(req.GetKey(), s, shown)
			}
		case *apiv1.ChangesRequest:
			res, ok := c.res.(*apiv1.ChangesResponse)
			if !ok {
				break
			}
			mirror := map[string]state{}
			maps.Copy(mirror, mirrors[[2]string{c.relay, req.GetCursor()}])
			for _, record := range recordsIn(c) {
				mirror[string(record.GetKeyId())] = stateIn(record)
			}
			if mirrors[[2]string{c.relay, res.GetCursor()}] = mirror; len(res.GetChanges()) == 0 {
				for id, key := range r.keys {
					see(key, mirror[id], mirrored)
				}
			}
		}
	}
}

// gatherConfirmations holds each confirmed member to what the caller's replica
// had shown. That may be the member's word from any earlier time.
func (r *replicas) gatherConfirmations() {
	for _, c := range r.calls {
		res, ok := c.res.(*apiv1.ConfirmResponse)
		if !ok || c.relay == r.Usurper {
			continue
		}
		req, _ := c.req.(*apiv1.ConfirmRequest)
		var least state
		for _, s := range r.sightings[req.GetKey()] {
			if s.relay == c.relay && s.kind <= deleting && s.end < c.start && least.before(s.state) && !r.wasRolledBack(c.relay, s.start, c.end) {
				least = s.state
			}
		}
		for _, member := range res.GetConfirmed() {
			r.sightings[req.GetKey()] = append(r.sightings[req.GetKey()], sighting{least, member, 0, c.end, confirmed})
		}
	}
}

// checkAuthor demands that a record was written by a domain with authority.
func (r *replicas) checkAuthor(c *call, key string, record *apiv1.Record) {
	r.checkDeleter(c, key, stateIn(record))
	if record.GetDeleted() {
		return
	}
	for _, part := range r.parts(record.GetValue()) {
		if !slices.ContainsFunc(r.mutations[key], func(m authored) bool {
			return m.start < c.end && max(m.GetGeneration(), 1) == record.GetGeneration() && slices.Contains(r.parts(m.GetPut()), part) &&
				(m.relay == record.GetOrigin() || r.Policy == "domain-merge")
		}) {
			r.report("P6", "forged", "#%d: %s shows %q under %s in %s, which no writer put in that generation", c.end, c.relay, part, key, r.name)
		}
	}
}

func (r *replicas) checkDeleter(c *call, key string, s state) {
	if s.ended() > 0 && !slices.ContainsFunc(r.mutations[key], func(m authored) bool {
		return m.start < c.end && m.GetDelete() && max(m.GetGeneration(), 1) == s.ended()
	}) {
		r.report("P6", "forged", "#%d: %s shows %s in %s at %v, and no writer deleted it", c.end, c.relay, key, r.name, s)
	}
}

// parts returns the elements of a merged value, or else the value itself.
func (r *replicas) parts(value []byte) (parts []string) {
	if r.Policy != "domain-merge" || json.Unmarshal(value, &parts) != nil {
		return []string{string(value)}
	}
	return parts
}
