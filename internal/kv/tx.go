package kv

import (
	"bytes"
	"errors"
	"fmt"
	"iter"

	"github.com/cockroachdb/pebble/v2"

	"github.com/fedrelay/fedrelay/internal/keys"
	"github.com/fedrelay/fedrelay/internal/migrate"
)

// Tx is a transaction. It reads its own writes; that of a View cannot write.
//
// Values are sealed on the way in and bound to their key. Keys are stored as
// they are, so they must be counters or keyed hashes, in a table that the
// store's schema declares.
//
// Reads return no error. One that fails finds nothing, and the transaction
// then fails as a whole, whatever its function returns.
type Tx struct {
	store     *Store
	reader    pebble.Reader
	batch     *pebble.Batch
	head      head
	journal   migrate.Journal
	littered  bool
	garbage   int64 // the bytes of that litter
	tallies   map[HoldID]*tally
	copies    []keptRow // for holds, and yet to be written
	copyBytes int
	seeker    *pebble.Iterator // of Find
	err       error
}

func (tx *Tx) run(fn func(*Tx) error) error {
	err := fn(tx)
	if tx.seeker != nil {
		tx.Corrupt(tx.seeker.Close())
	}
	if tx.err != nil {
		return tx.store.quarantine(tx.err)
	}
	return err
}

// Corrupt fails the transaction and quarantines the store, because what was
// read makes no sense. It does nothing if err is nil.
func (tx *Tx) Corrupt(err error) {
	if tx.err == nil {
		tx.err = err
	}
}

// Size is how many bytes a write transaction has written so far.
func (tx *Tx) Size() int { return tx.batch.Len() + tx.copyBytes }

// Failed reports whether a read has failed. A loop that expects to make
// progress must check it.
func (tx *Tx) Failed() bool { return tx.err != nil }

// Get returns the value at key. The caller owns it.
func (tx *Tx) Get(key []byte) (value []byte, ok bool) {
	sealed, closer, err := tx.reader.Get(key)
	if err != nil {
		if !errors.Is(err, pebble.ErrNotFound) {
			tx.Corrupt(err)
		}
		return nil, false
	}
	defer closer.Close()
	return tx.unseal(key, sealed)
}

// Find is Get for many keys in one transaction, present or not. It keeps one iterator
// for the transaction, and consults the filters of the last level, which Pebble's
// own Get passes over.
func (tx *Tx) Find(key []byte) (value []byte, ok bool) {
	options := pebble.IterOptions{UseL6Filters: true}
	if tx.seeker != nil {
		tx.seeker.SetOptions(&options) // It then sees what has been written since.
	} else if it, err := tx.reader.NewIter(&options); err == nil {
		tx.seeker = it
	} else {
		tx.Corrupt(err)
		return nil, false
	}
	if !tx.seeker.SeekPrefixGE(key) {
		tx.Corrupt(tx.seeker.Error())
		return nil, false
	}
	sealed, err := tx.seeker.ValueAndErr()
	if err != nil {
		tx.Corrupt(err)
		return nil, false
	}
	return tx.unseal(key, sealed)
}

func (tx *Tx) unseal(key, sealed []byte) ([]byte, bool) {
	value, err := tx.store.sealer.Open(nil, sealed, key)
	if err != nil {
		tx.Corrupt(fmt.Errorf("key %x: %w", key, err))
	}
	return value, err == nil
}

// Set stores value at key. Neither is kept after the call.
func (tx *Tx) Set(key, value []byte) {
	tx.requireDeclared(key)
	op := tx.batch.SetDeferred(len(key), len(value)+keys.SealOverhead)
	copy(op.Key, key)
	tx.store.sealer.Seal(op.Value[:0], value, op.Key)
	tx.Corrupt(op.Finish())
}

// SetKey stores a key with no value, for an index that only Keys reads.
func (tx *Tx) SetKey(key []byte) {
	tx.requireDeclared(key)
	tx.Corrupt(tx.batch.Set(key, nil, nil))
}

func (tx *Tx) requireDeclared(key []byte) {
	if !tx.Declared(key) {
		tx.Corrupt(fmt.Errorf("key %x is in no declared table", key))
	}
}

// MAC returns a keyed hash for one purpose in this store.
func (tx *Tx) MAC(purpose string) *keys.MAC {
	return tx.store.engine.cfg.Ring.MAC(purpose + " " + tx.store.subject)
}

// Delete removes key, if it is there.
func (tx *Tx) Delete(key []byte) { tx.Corrupt(tx.batch.Delete(key, nil)) }

// DeleteSized is Delete for a value of about the given size, and the way to
// delete one of [Kind.Content]: it is then litter, which an erasure is due for.
func (tx *Tx) DeleteSized(key []byte, size int) {
	if k := tx.store.schema.KindOf(key); k != nil && k.Content {
		tx.littered, tx.garbage = true, tx.garbage+int64(size)
	}
	tx.Corrupt(tx.batch.DeleteSized(key, uint32(size+keys.SealOverhead), nil))
}

// DeleteRange removes the keys in [from, to).
func (tx *Tx) DeleteRange(from, to []byte) { tx.Corrupt(tx.batch.DeleteRange(from, to, nil)) }

// Scan yields the keys in [from, to) in order, with their values, as they were
// when the loop began. The caller owns each value; a key is valid for one step.
func (tx *Tx) Scan(from, to []byte) iter.Seq2[[]byte, []byte] {
	return func(yield func(key, value []byte) bool) {
		for it := range tx.positions(from, to) {
			sealed, err := it.ValueAndErr()
			if err != nil {
				tx.Corrupt(err)
				return
			}
			if value, ok := tx.unseal(it.Key(), sealed); !ok || !yield(it.Key(), value) {
				return
			}
		}
	}
}

// Rest is Scan to the end of a table, from a key in it or with nil from its start.
func (tx *Tx) Rest(table string, from []byte) iter.Seq2[[]byte, []byte] {
	if from == nil {
		from = Key(table)
	}
	return tx.Scan(from, PrefixEnd(Key(table)))
}

// Keys is Scan without the values.
func (tx *Tx) Keys(from, to []byte) iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for it := range tx.positions(from, to) {
			if !yield(it.Key()) {
				return
			}
		}
	}
}

func (tx *Tx) positions(from, to []byte) iter.Seq[*pebble.Iterator] {
	return func(yield func(*pebble.Iterator) bool) {
		if to != nil && bytes.Compare(from, to) >= 0 {
			return
		}
		it, err := tx.reader.NewIter(&pebble.IterOptions{LowerBound: from, UpperBound: to})
		if err != nil {
			tx.Corrupt(err)
			return
		}
		defer func() { tx.Corrupt(it.Close()) }()
		for ok := it.First(); ok && tx.err == nil && yield(it); {
			ok = it.Next()
		}
	}
}

// PrefixEnd returns the first key after all that start with prefix.
func PrefixEnd(prefix []byte) []byte {
	for i := len(prefix) - 1; i >= 0; i-- {
		if prefix[i] != 0xff {
			return append(bytes.Clone(prefix[:i]), prefix[i]+1)
		}
	}
	return nil
}
