package kv

import (
	"errors"
	"fmt"

	"github.com/cockroachdb/pebble/v2"
)

// Export calls visit with every row of one snapshot whose kind is backed up, in
// order and in clear. The value is nil for a key that SetKey stored.
// Neither is valid after the call.
func (s *Store) Export(visit func(key, value []byte) error) error {
	return s.View(func(tx *Tx) error {
		buffer := []byte{}
		for it := range tx.positions(nil, nil) {
			sealed, err := it.ValueAndErr()
			var value []byte
			switch kind := s.schema.KindOf(it.Key()); {
			case kind == nil:
				err = fmt.Errorf("key %x is in no declared table", it.Key())
			case !kind.BackedUp:
				continue
			case err == nil && len(sealed) > 0:
				buffer, err = s.sealer.Open(buffer[:0], sealed, it.Key())
				value = buffer
			}
			if tx.Corrupt(err); tx.Failed() {
				break
			}
			if err := visit(it.Key(), value); err != nil {
				return err
			}
		}
		return nil
	})
}

// importBatchBytes bounds what an import holds in memory.
const importBatchBytes = 256 << 10

// Import creates the store from rows that Export gave, under a new data key.
// rows calls add for each. The store is whole only if Import returns nil, and
// is closed either way, for another engine to open and to derive the rest.
func (s *Store) Import(rows func(add func(key, value []byte)) error) error {
	if err := s.begin(); err != nil {
		return err
	}
	tx := &Tx{store: s, batch: s.db.NewBatch()}
	commit := func() {
		if err := tx.batch.Commit(pebble.NoSync); err != nil {
			s.fatal(err)
		}
		tx.batch.Reset()
	}
	tx.markStale()
	err := rows(func(key, value []byte) {
		if value == nil {
			tx.SetKey(key)
		} else {
			tx.Set(key, value)
		}
		if tx.batch.Len() >= importBatchBytes {
			commit()
		}
	})
	commit()
	err = errors.Join(err, tx.err, tx.batch.Close(), s.db.Flush())
	s.end()
	return errors.Join(err, s.shut())
}
