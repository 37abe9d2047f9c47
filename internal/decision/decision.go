// Package decision keeps what an operator has decided and no restore may undo,
// such as a revocation or a purge. Facts are only ever added, so any two copies
// merge by union.
//
// Whoever acts on a decision records it first, then applies it, and applies all
// of its kind again at each start, before anything is served.
package decision

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/fedrelay/fedrelay/internal/refusal"
)

// maxKindBytes bounds the memory that the facts of one kind take. Each kind has
// its own bound, so that no number of purges can stop a revocation.
const maxKindBytes = 64 << 20

// Kind says what was decided. The package that acts on a kind declares it.
type Kind string

// Fact is one decision. Kind, Subject and Name identify it.
type Fact struct {
	Kind Kind
	// Subject is what it is about, such as a domain.
	Subject string
	// Name tells it from the others about that subject, such as a key.
	Name string
	Time time.Time
	// Detail belongs to the kind. It is shared, and must not be changed.
	Detail []byte
}

func (f Fact) size() int {
	const overhead = 256
	return overhead + len(f.Subject) + len(f.Name) + len(f.Detail)
}

// Store is one copy of the facts. A damaged one fails with QUARANTINED.
type Store interface {
	// Decisions returns every fact.
	Decisions() ([]Fact, error)
	// AddDecisions durably adds those of the facts that it lacks.
	AddDecisions(facts []Fact) error
}

// Merge adds to one store what only the other has.
func Merge(to, from Store) error {
	facts, err := from.Decisions()
	if err != nil || len(facts) == 0 {
		return err
	}
	return to.AddDecisions(facts)
}

// Set is a relay's decisions. It is safe for concurrent use, and reading it
// does no I/O.
type Set struct {
	now            func() time.Time
	ledger, mirror Store
	// recording is a channel because its holder waits for the disk.
	recording chan struct{}

	mu    sync.RWMutex
	facts map[topic]map[string]Fact // by name
	bytes map[Kind]int
}

type topic struct {
	kind    Kind
	subject string
}

// Open brings the ledger's copy and its mirror in the data up to each other.
// Either may be damaged. If both are it fails, and returns a set that is empty and
// records nothing, which will do for repairing them.
func Open(now func() time.Time, ledger, mirror Store) (*Set, error) {
	s := &Set{
		now: now, ledger: ledger, mirror: mirror, recording: make(chan struct{}, 1),
		facts: map[topic]map[string]Fact{}, bytes: map[Kind]int{},
	}
	if err := errors.Join(unlessDamaged(Merge(ledger, mirror)), unlessDamaged(Merge(mirror, ledger))); err != nil {
		return nil, err
	}
	facts, err := ledger.Decisions()
	if err != nil && unlessDamaged(err) == nil {
		if facts, err = mirror.Decisions(); err != nil && unlessDamaged(err) == nil {
			return s, err
		}
	}
	if err != nil {
		return nil, err
	}
	for _, f := range facts {
		s.add(f)
	}
	return s, nil
}

func unlessDamaged(err error) error {
	if refusal.ReasonOf(err) == refusal.Quarantined {
		return nil
	}
	return err
}

// Record makes a fact durable, with the present time if it has none. If there
// is one of that kind, subject and name already, it returns that one instead.
func (s *Set) Record(f Fact) (first Fact, existed bool, err error) {
	s.recording <- struct{}{}
	defer func() { <-s.recording }()
	if first, ok := s.Get(f.Kind, f.Subject, f.Name); ok {
		return first, true, nil
	}
	if s.bytes[f.Kind]+f.size() > maxKindBytes {
		return Fact{}, false, refusal.Errorf(refusal.TooLarge,
			"the ledger keeps %d MiB of decisions of the kind %q, and has no room for this one", maxKindBytes>>20, f.Kind)
	}
	if f.Time.IsZero() {
		f.Time = s.now()
	}
	f.Time, f.Detail = f.Time.UTC().Truncate(time.Microsecond), slices.Clone(f.Detail)
	if err := s.ledger.AddDecisions([]Fact{f}); err != nil {
		return Fact{}, false, err
	}
	s.add(f)
	_ = s.mirror.AddDecisions([]Fact{f}) // The fact stands, and the next start brings the mirror up.
	return f, false, nil
}

func (s *Set) add(f Fact) {
	s.mu.Lock()
	defer s.mu.Unlock()
	t := topic{f.Kind, f.Subject}
	if s.facts[t] == nil {
		s.facts[t] = map[string]Fact{}
	}
	s.facts[t][f.Name] = f
	s.bytes[f.Kind] += f.size()
}

// Get returns one fact.
func (s *Set) Get(kind Kind, subject, name string) (Fact, bool) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	f, ok := s.facts[topic{kind, subject}][name]
	return f, ok
}

// List returns the facts of a kind about a subject, oldest first.
func (s *Set) List(kind Kind, subject string) []Fact {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.SortedFunc(maps.Values(s.facts[topic{kind, subject}]), byAge)
}

// All returns the facts of a kind, oldest first.
func (s *Set) All(kind Kind) (all []Fact) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	for t, facts := range s.facts {
		if t.kind == kind {
			all = slices.AppendSeq(all, maps.Values(facts))
		}
	}
	slices.SortFunc(all, byAge)
	return all
}

// Facts returns every fact, in no order.
func (s *Set) Facts() (all []Fact) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	for _, facts := range s.facts {
		all = slices.AppendSeq(all, maps.Values(facts))
	}
	return all
}

func byAge(a, b Fact) int {
	return cmp.Or(a.Time.Compare(b.Time), cmp.Compare(a.Subject, b.Subject), cmp.Compare(a.Name, b.Name))
}
