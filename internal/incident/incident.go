// Package incident keeps the list of things that need an operator's attention.
package incident

import (
	"cmp"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"
)

// Kind is the public name of a kind of incident.
type Kind string

// The kinds of incident.
const (
	Rollback     Kind = "rollback"
	Corruption   Kind = "corruption"
	Capacity     Kind = "capacity"
	Replication  Kind = "replication"
	Migration    Kind = "migration"
	Unauthorized Kind = "unauthorized"
	Credential   Kind = "credential"
	Resurrection Kind = "resurrection"
)

// maxPerTopic bounds the incidents of one kind about one subject, so that one
// peer cannot push out what is said of the others. The oldest goes first.
const maxPerTopic = 16

// ID tells one incident from another.
type ID struct {
	Kind Kind
	// Subject is what it concerns, such as peers/b.example.
	Subject string
	// Key separates incidents of one kind about one subject. It may be empty.
	Key string
}

// Incident is one entry of the list. It holds no user content.
type Incident struct {
	ID
	Detail              string
	FirstSeen, LastSeen time.Time
	// condition is true of one that was set, and not raised.
	condition bool
}

// Store keeps raised incidents across restarts.
type Store interface {
	Incidents() ([]Incident, error)
	// SaveIncident durably puts in, and removes those named by dropped.
	SaveIncident(in Incident, dropped []ID) error
	// DropIncidents durably removes incidents.
	DropIncidents([]ID) error
}

// Log is a relay's incidents. It is safe for concurrent use.
type Log struct {
	now func() time.Time
	log *slog.Logger

	mu     sync.Mutex
	store  Store
	topics map[ID][]Incident // by ID without its Key, oldest first
}

// NewLog returns an empty log, which lives in memory until Attach.
func NewLog(now func() time.Time, log *slog.Logger) *Log {
	return &Log{now: now, log: log, topics: map[ID][]Incident{}}
}

// Attach loads the incidents in store, and keeps raised ones there from now on.
// It comes after NewLog because opening that store may itself raise one, and again
// after that store's repair.
func (l *Log) Attach(store Store) error {
	stored, err := store.Incidents()
	if err != nil {
		return err
	}
	slices.SortFunc(stored, byAge)
	l.mu.Lock()
	raised := slices.DeleteFunc(slices.Concat(slices.Collect(maps.Values(l.topics))...), func(in Incident) bool { return in.condition })
	for _, in := range stored {
		if l.find(in.ID) == nil {
			l.add(in)
		}
	}
	l.store = store
	l.mu.Unlock()
	for _, in := range raised {
		l.save(store, in, nil)
	}
	return nil
}

// Raise records an event, durably. Raising it again updates it; only a new
// detail costs a sync.
func (l *Log) Raise(id ID, detail string) {
	l.mu.Lock()
	in, changed, dropped := l.note(id, detail)
	store := l.store
	l.mu.Unlock()
	if changed && store != nil {
		l.save(store, in, dropped)
	}
}

// Set records a condition that lasts until Clear. It is not stored, as its
// cause shows again after a restart, and so costs no I/O.
func (l *Log) Set(id ID, detail string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.note(id, detail)
	l.find(id).condition = true
}

// Clear ends a condition, if it was set.
func (l *Log) Clear(id ID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.find(id) == nil {
		return
	}
	l.topics[id.topic()] = slices.DeleteFunc(l.topics[id.topic()], func(in Incident) bool { return in.ID == id })
	l.log.Info("incident over", "kind", id.Kind, "subject", id.Subject)
}

// List returns every incident, oldest first.
func (l *Log) List() []Incident {
	l.mu.Lock()
	defer l.mu.Unlock()
	all := slices.Concat(slices.Collect(maps.Values(l.topics))...)
	slices.SortFunc(all, byAge)
	return all
}

func (l *Log) note(id ID, detail string) (in Incident, changed bool, dropped []ID) {
	now := l.now()
	if known := l.find(id); known != nil {
		changed = known.Detail != detail
		known.Detail, known.LastSeen = detail, now
		return *known, changed, nil
	}
	l.log.Warn("incident", "kind", id.Kind, "subject", id.Subject, "detail", detail)
	in = Incident{ID: id, Detail: detail, FirstSeen: now, LastSeen: now}
	return in, true, l.add(in)
}

func (l *Log) find(id ID) *Incident {
	topic := l.topics[id.topic()]
	if i := slices.IndexFunc(topic, func(in Incident) bool { return in.ID == id }); i >= 0 {
		return &topic[i]
	}
	return nil
}

func (l *Log) add(in Incident) (dropped []ID) {
	topic := l.topics[in.topic()]
	if len(topic) == maxPerTopic {
		dropped = []ID{topic[0].ID}
		topic = slices.Delete(topic, 0, 1)
	}
	l.topics[in.topic()] = append(topic, in)
	return dropped
}

// save goes on after a failure: the incident is still logged and listed, and a
// store that cannot take it raises an incident of its own.
func (l *Log) save(store Store, in Incident, dropped []ID) {
	if err := store.SaveIncident(in, dropped); err != nil {
		l.log.Error("incident not stored", "kind", in.Kind, "subject", in.Subject, "error", err)
	}
}

func (id ID) topic() ID { return ID{Kind: id.Kind, Subject: id.Subject} }

func byAge(a, b Incident) int {
	return cmp.Or(a.FirstSeen.Compare(b.FirstSeen), cmp.Compare(a.Subject, b.Subject),
		cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Key, b.Key))
}
