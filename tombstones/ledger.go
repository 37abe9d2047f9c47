// Package tombstones is the deletion ledger: a second copy of a collection's
// tombstones, kept apart from its records, so that putting back an old copy of
// the records undoes no deletion.
//
// A deletion is committed to the replica first, where it is atomic with the
// rest of its write, and to the ledger second. Until both have it, it is not
// shown, shipped or acknowledged: see [Ledger.Await].
package tombstones

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/fedrelay/fedrelay/conflict"
)

// Ledger keeps a [Store] in step with its [Source]. It is safe for concurrent use.
type Ledger struct {
	store  Store
	source Source

	turn    chan struct{} // held by the one caller that writes to store
	mark    Mark          // guarded by turn
	through atomic.Uint64 // mark.Change, for those who need not wait
}

// Open brings a ledger and its replica each up to the other. Nothing may read or
// write the replica meanwhile. If it may lack deletions that the ledger has,
// bury is called with all of the ledger's tombstones, to commit them to it.
//
// When the two are in step, which is nearly always, Open takes constant time.
// Each of its steps can be repeated, and the mark moves last, so a crash in the
// middle only means that the next call starts again.
func Open(ctx context.Context, store Store, source Source, bury func([]conflict.Entry) error) (*Ledger, error) {
	mark, err := store.Mark(ctx)
	if err != nil {
		return nil, err
	}
	_, _, err = source.Journal(ctx, mark)
	outOfStep := errors.Is(err, ErrOutOfStep)
	if err != nil && !outOfStep {
		return nil, err
	}
	if outOfStep || mark == (Mark{}) {
		if err := store.Each(ctx, bury); err != nil {
			return nil, fmt.Errorf("apply the ledger: %w", err)
		}
	}
	l := &Ledger{store: store, source: source, turn: make(chan struct{}, 1), mark: mark}
	if outOfStep {
		if mark, err = copyAll(ctx, store, source); err != nil {
			return nil, err
		}
		if err := l.record(ctx, nil, mark); err != nil {
			return nil, err
		}
	}
	l.through.Store(l.mark.Change)
	for more := true; more; {
		if more, err = l.follow(ctx); err != nil {
			return nil, err
		}
	}
	return l, nil
}

// Rebuild adds every deletion that source proves to a ledger that was lost or
// damaged. It takes nothing out.
func Rebuild(ctx context.Context, store Store, source Source) error {
	_, err := copyAll(ctx, store, source)
	return err
}

func copyAll(ctx context.Context, store Store, source Source) (Mark, error) {
	return source.Tombstones(ctx, func(page []conflict.Entry) error {
		return store.Record(ctx, page, Mark{})
	})
}

// Await returns once the ledger durably holds the journal up to the deletion
// with that change number. Concurrent callers share the work, and one sync.
//
// Whoever has read or written the replica calls it, with the last deletion that
// the transaction could see, before revealing anything. Otherwise a restore
// could bring back a record that somebody had been told was gone.
func (l *Ledger) Await(ctx context.Context, deletion uint64) error {
	if l.through.Load() >= deletion {
		return nil
	}
	select {
	case l.turn <- struct{}{}:
		defer func() { <-l.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	for l.mark.Change < deletion {
		more, err := l.follow(ctx)
		if err != nil {
			return err
		}
		if !more {
			return fmt.Errorf("%w: change %d is not in the journal", ErrOutOfStep, deletion)
		}
	}
	return nil
}

// follow copies the next stretch of the journal, and reports whether there was one.
func (l *Ledger) follow(ctx context.Context) (bool, error) {
	page, mark, err := l.source.Journal(ctx, l.mark)
	if err != nil || len(page) == 0 {
		return false, err
	}
	return true, l.record(ctx, page, mark)
}

// record trims the journal only once the ledger is durable, so that a crash
// leaves each deletion in one of them.
func (l *Ledger) record(ctx context.Context, page []conflict.Entry, mark Mark) error {
	if err := l.store.Record(ctx, page, mark); err != nil {
		return err
	}
	l.mark = mark
	l.through.Store(mark.Change)
	return l.source.Trim(ctx, mark)
}
