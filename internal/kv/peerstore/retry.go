package peerstore

import (
	"github.com/fedrelay/fedrelay/internal/kv"
	"github.com/fedrelay/fedrelay/peers"
)

// Retry returns the link's stored retry state.
func (s *Store) Retry() (r peers.Retry) {
	s.kv.Exclusive(func() { r = s.retry })
	return r
}

// SaveRetry stores the link's retry state. Unless it is urgent, a store that is
// closed stays closed, and Close writes it.
func (s *Store) SaveRetry(r peers.Retry, urgent bool) error {
	if !urgent && !s.kv.IsOpen() {
		s.kv.Exclusive(func() { s.retry, s.retryUnsaved = r, true })
		return nil
	}
	return s.kv.Update(func(tx *kv.Tx) error {
		s.retry, s.retryUnsaved = r, false
		tx.Set(kv.Key(retryTable), kv.Row{}.Int(int64(r.Failures)).Bool(r.Open).Time(r.NextAttempt).Text(r.LastError))
		return nil
	})
}

func readRetry(tx *kv.Tx) peers.Retry {
	row, ok := tx.Get(kv.Key(retryTable))
	if !ok {
		return peers.Retry{}
	}
	f := tx.Fields(row)
	return peers.Retry{Failures: int(f.Int()), Open: f.Bool(), NextAttempt: f.Time(), LastError: f.Text()}
}
