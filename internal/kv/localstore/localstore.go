// Package localstore keeps what belongs to no peer and no collection.
package localstore

import (
	"github.com/fedrelay/fedrelay/internal/incident"
	"github.com/fedrelay/fedrelay/internal/keys"
	"github.com/fedrelay/fedrelay/internal/kv"
)

const incidentTable = "i" // by keyed hash of the incident's ID

// Store is an [incident.Store].
type Store struct {
	kv    *kv.Store
	names *keys.MAC
}

// New returns the local store in s.
func New(s *kv.Store, ring *keys.Ring) *Store { return &Store{s, ring.MAC("incident names")} }

// Incidents returns every stored incident.
func (s *Store) Incidents() (all []incident.Incident, err error) {
	err = s.kv.View(func(tx *kv.Tx) error {
		for _, value := range tx.Scan(kv.Key(incidentTable), kv.PrefixEnd(kv.Key(incidentTable))) {
			f := tx.Fields(value)
			all = append(all, incident.Incident{
				ID:     incident.ID{Kind: incident.Kind(f.Text()), Subject: f.Text(), Key: f.Text()},
				Detail: f.Text(), FirstSeen: f.Time(), LastSeen: f.Time(),
			})
		}
		return nil
	})
	return all, err
}

// SaveIncident durably puts in, and removes those named by dropped.
func (s *Store) SaveIncident(in incident.Incident, dropped []incident.ID) error {
	return s.kv.Update(func(tx *kv.Tx) error {
		for _, id := range dropped {
			tx.Delete(s.key(id))
		}
		tx.Set(s.key(in.ID), kv.Row{}.Text(string(in.Kind)).Text(in.Subject).Text(in.Key).
			Text(in.Detail).Time(in.FirstSeen).Time(in.LastSeen))
		return nil
	})
}

func (s *Store) key(id incident.ID) []byte {
	sum := s.names.Sum([]byte(id.Kind), []byte(id.Subject), []byte(id.Key))
	return append(kv.Key(incidentTable), sum[:]...)
}
