package sim

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"

	"github.com/fedrelay/fedrelay/relay/apiv1"
	"github.com/fedrelay/fedrelay/relay/client"
)

// What the tests of records have in common. They use one collection.

const notes = "notes"

// terms is the file of that collection.
type terms struct {
	policy           string
	writers, readers []*Relay
	more             string
}

func (t terms) String() string {
	list := func(relays []*Relay) (quoted []string) {
		for _, r := range relays {
			quoted = append(quoted, fmt.Sprintf("%q", r.Domain))
		}
		return quoted
	}
	if t.policy == "" {
		t.policy = "tombstone-wins"
	}
	return fmt.Sprintf("policy = %q\nwriters = [%s]\nreaders = [%s]\n%s\n",
		t.policy, strings.Join(list(t.writers), ", "), strings.Join(list(t.readers), ", "), t.more)
}

// share gives the file to every member.
func (t terms) share() {
	for _, r := range slices.Concat(t.writers, t.readers) {
		r.setTerms(t)
	}
}

func (r *Relay) setTerms(t terms) { r.SetFile("collections/"+notes+".toml", t.String()) }

func relays(rs ...*Relay) []*Relay { return rs }

// quickRetries keeps outages short, as the simulation pays for each second.
const quickRetries = "[retry]\ninitial = '100ms'\nmax = '1s'\ntimeout = '3s'"

func duo(w *World) (a, b *Relay) {
	rs := w.Federation(quickRetries, "a.example", "b.example")
	return rs[0], rs[1]
}

func trio(w *World) (a, b, c *Relay) {
	rs := w.Federation(quickRetries, "a.example", "b.example", "c.example")
	return rs[0], rs[1], rs[2]
}

func putOf(key, value string) *apiv1.Mutation {
	return &apiv1.Mutation{Key: key, Action: &apiv1.Mutation_Put{Put: []byte(value)}}
}

func deleteOf(key string) *apiv1.Mutation {
	return &apiv1.Mutation{Key: key, Action: &apiv1.Mutation_Delete{Delete: true}}
}

func inLife(generation uint64, m *apiv1.Mutation) *apiv1.Mutation {
	m.Generation = generation
	return m
}

func atVersion(version uint64, m *apiv1.Mutation) *apiv1.Mutation {
	m.Version = version
	return m
}

func onlyIf(version uint64, m *apiv1.Mutation) *apiv1.Mutation {
	m.IfVersion = &version
	return m
}

func (r *Relay) tryWrite(mutations ...*apiv1.Mutation) ([]*apiv1.Record, error) {
	res, err := r.Write(context.Background(), &apiv1.WriteRequest{Collection: notes, OperationId: rand.Text(), Mutations: mutations})
	return res.GetRecords(), err
}

func (r *Relay) write(mutations ...*apiv1.Mutation) []*apiv1.Record {
	r.world.T.Helper()
	records, err := r.tryWrite(mutations...)
	r.world.must(err)
	return records
}

// refusalOf returns the reason for which a write fails.
func (r *Relay) refusalOf(mutations ...*apiv1.Mutation) string {
	_, err := r.tryWrite(mutations...)
	return client.Reason(err)
}

// putAll gives each key the same value.
func (r *Relay) putAll(keys []string, value string) {
	r.world.T.Helper()
	r.writeEach(keys, func(key string) *apiv1.Mutation { return putOf(key, value) })
}

func (r *Relay) writeEach(keys []string, mutation func(key string) *apiv1.Mutation) {
	r.world.T.Helper()
	for chunk := range slices.Chunk(keys, 1000) {
		var mutations []*apiv1.Mutation
		for _, key := range chunk {
			mutations = append(mutations, mutation(key))
		}
		r.write(mutations...)
	}
}

// shows returns a record as "value@version", or the reason why there is none.
func (r *Relay) shows(key string) string {
	res, err := r.Get(context.Background(), &apiv1.GetRequest{Collection: notes, Key: key})
	if err != nil {
		return client.Reason(err)
	}
	return fmt.Sprintf("%s@%d", res.GetRecord().GetValue(), res.GetRecord().GetVersion())
}

func awaitShown(key, want string, rs ...*Relay) {
	for _, r := range rs {
		r.world.T.Helper()
		r.world.Eventually(fmt.Sprintf("%s shows %s as %.40s", r.Domain, key, want), func() bool { return r.shows(key) == want })
	}
}

// changesSince reads the feed to its end.
func (r *Relay) changesSince(cursor string) (all []*apiv1.Change, next string, err error) {
	for {
		res, err := r.Changes(context.Background(), &apiv1.ChangesRequest{Collection: notes, Cursor: cursor, MaxChanges: 1000})
		if err != nil || len(res.GetChanges()) == 0 {
			return all, res.GetCursor(), err
		}
		all, cursor = append(all, res.GetChanges()...), res.GetCursor()
	}
}

// contents spells out all that a replica shows, tombstones included.
func (r *Relay) contents() string {
	changes, _, err := r.changesSince("")
	if err != nil {
		return r.Domain + " " + client.Reason(err)
	}
	var lines []string
	for _, change := range changes {
		rec := change.GetRecord()
		lines = append(lines, fmt.Sprintf("%x %d %v %d %s %q", rec.GetKeyId(), rec.GetGeneration(), rec.GetDeleted(), rec.GetVersion(), rec.GetOrigin(), rec.GetValue()))
	}
	slices.Sort(lines)
	return strings.Join(lines, "\n")
}

// converge waits until the replicas show the same, and has the digests prove it.
func converge(rs ...*Relay) {
	w := rs[0].world
	w.T.Helper()
	w.Eventually("the replicas converge", func() bool {
		for _, r := range rs {
			if st := r.replica(); st.GetState() != "ready" || st.GetBytes() != rs[0].replica().GetBytes() {
				return false
			}
		}
		want := rs[0].contents()
		return !slices.ContainsFunc(rs[1:], func(r *Relay) bool { return r.contents() != want })
	})
	for _, r := range rs[1:] {
		w.Eventually(rs[0].Domain+" verifies "+r.Domain, func() bool { return slices.Contains(rs[0].verify().GetEqual(), r.Domain) })
	}
}

func (r *Relay) replica() *apiv1.CollectionStatus {
	r.world.T.Helper()
	for _, c := range r.Status().GetCollections() {
		if c.GetName() == notes {
			return c
		}
	}
	return nil
}

func (r *Relay) member(other *Relay) *apiv1.MemberStatus {
	r.world.T.Helper()
	for _, m := range r.replica().GetMembers() {
		if m.GetDomain() == other.Domain {
			return m
		}
	}
	return nil
}

func (r *Relay) awaitMember(other *Relay, state string) {
	r.world.T.Helper()
	r.world.Eventually(r.Domain+" sees "+other.Domain+" "+state, func() bool { return r.member(other).GetState() == state })
}

func (r *Relay) awaitReady() {
	r.world.T.Helper()
	r.world.Eventually(r.Domain+" is ready", func() bool { return r.replica().GetState() == "ready" })
}

func (r *Relay) verify() *apiv1.VerifyCollectionResponse {
	r.world.T.Helper()
	res, err := r.VerifyCollection(context.Background(), &apiv1.VerifyCollectionRequest{Collection: notes})
	r.world.must(err)
	return res
}

func (r *Relay) forceRecovery() {
	r.world.T.Helper()
	_, err := r.RecoverCollection(context.Background(), &apiv1.RecoverCollectionRequest{Collection: notes})
	r.world.must(err)
}

func (r *Relay) recordIncidents(kind string) []string { return r.Incidents(kind, "collections/"+notes) }

// A flavour is a policy, with what it takes to write under it.
type flavour struct{ policy, more string }

func flavours() []flavour {
	return []flavour{
		{"tombstone-wins", ""}, {"monotonic-version", ""}, {"last-writer-wins", ""},
		{"append-only", ""}, {"domain-merge", "merge = 'set'"},
	}
}

// put returns the n-th put of a key.
func (f flavour) put(key string, n uint64) *apiv1.Mutation {
	m := putOf(key, fmt.Sprintf(`["%d"]`, n))
	if f.policy == "monotonic-version" {
		m.Version = n
	}
	return m
}
