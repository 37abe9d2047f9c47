package migrate

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dustin/go-humanize"
)

// Store is all that a runner needs of an engine.
type Store[T any] interface {
	// Lock keeps other runners away until unlock, or until its holder dies.
	Lock(context.Context) (unlock func(), err error)
	Journal() (Journal, error)
	// Update durably commits what fn writes together with the journal as fn leaves
	// it, or nothing if fn fails. It has first obeyed [List.MustWithdraw].
	Update(fn func(T, *Journal) error) error
	// Space returns the store's size, and how much more may be written.
	Space() (size, free int64)
	// Traffic is a count that rises while anything but a runner uses the engine.
	Traffic() uint64
}

// Mode is what the relay is doing while a runner works.
type Mode int

const (
	// Stopped lets it do everything.
	Stopped Mode = iota
	// Starting is for what cannot wait until the relay serves: offline migrations,
	// and another try at a step that has failed.
	Starting
	// Serving is for online migrations.
	Serving
)

// Why a runner stops short, beside the failure of a step or of the store.
var (
	ErrOffline = errors.New("it is offline, and the relay is serving")
	ErrNoSpace = errors.New("not enough space")
)

// While there is traffic, a runner rests restFactor times as long as it worked.
const (
	restFactor = 4
	minRest    = time.Millisecond
)

// Runner migrates one store.
type Runner[T any] struct {
	Store      Store[T]
	Migrations List[T]
}

// Run takes the store as far as it may go, from wherever it is. The operator has
// finalized the schemas up to final. It may be cut off at any point.
func (r Runner[T]) Run(ctx context.Context, mode Mode, final int) error {
	unlock, err := r.Store.Lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	for traffic := r.Store.Traffic(); ctx.Err() == nil; {
		start := time.Now()
		if more, err := r.step(mode, final); err != nil || !more {
			return err
		}
		if before := traffic; mode == Serving {
			if traffic = r.Store.Traffic(); traffic != before {
				select {
				case <-time.After(max(minRest, restFactor*time.Since(start))):
				case <-ctx.Done():
				}
			}
		}
	}
	return ctx.Err()
}

// step makes one commit, if one is due.
func (r Runner[T]) step(mode Mode, final int) (more bool, err error) {
	j, err := r.Store.Journal()
	if err != nil {
		return false, err
	}
	if r.Migrations.MustWithdraw(j) {
		j.Doing = nil
	} else if !r.Migrations.knows(j) {
		return false, fmt.Errorf("the migration %q to schema %d was begun by another build", j.Doing.Name, j.Doing.Schema)
	}
	left := r.Migrations.Left(j)
	if len(left) == 0 {
		return false, nil
	}
	m := left[0]
	isFinal, stage := m.Schema <= max(final, j.Needs.Schema), j.Stage(m.Schema)
	switch {
	case !isFinal && (!m.Reversible || stage == Backfilled):
		return false, nil
	case mode == Starting && m.Online && (j.Doing == nil || j.Doing.Failure == ""):
		return false, nil
	case mode == Serving && !m.Online:
		err = ErrOffline
	default:
		if err = r.checkSpace(m, stage); err == nil {
			err = r.commit(m, isFinal)
		}
	}
	if err != nil {
		return false, fmt.Errorf("the migration %q to schema %d: %w", m.Name, m.Schema, err)
	}
	return true, nil
}

// Space returns what the migration takes of the disk, in a store of a given size.
func (m Migration[T]) Space(size int64) int64 { return size * m.Growth / 100 }

// checkSpace wants room for all of a migration before it begins, and then for each
// chunk, as others fill the disk too. A contract gives space back.
func (r Runner[T]) checkSpace(m Migration[T], stage Stage) error {
	size, free := r.Store.Space()
	need := m.Space(size)
	if stage == Backfilling {
		need = min(need, chunkBytes)
	}
	if (stage == Waiting || stage == Backfilling) && need > free {
		return fmt.Errorf("%w: it needs %s, and has %s", ErrNoSpace, humanize.IBytes(uint64(need)), humanize.IBytes(uint64(free)))
	}
	return nil
}

// commit journals a step's failure, so that the next start tries it before it serves.
func (r Runner[T]) commit(m Migration[T], isFinal bool) error {
	var failure error
	err := r.Store.Update(func(tx T, j *Journal) error {
		failure = m.advance(tx, j, isFinal)
		return failure
	})
	if failure == nil || !errors.Is(err, failure) {
		return err
	}
	return errors.Join(err, r.Store.Update(func(_ T, j *Journal) error {
		if j.Doing != nil {
			j.Doing.Failure = failure.Error()
		}
		return nil
	}))
}

// advance goes by the journal in its own transaction, as another release may have
// withdrawn the migration since the runner looked. The previous release is locked
// out by the same commit that first does something that it could not live with.
func (m Migration[T]) advance(tx T, j *Journal, isFinal bool) error {
	switch j.Stage(m.Schema) {
	case Waiting:
		if !m.Reversible {
			j.Require(m.Needs)
		}
		j.Doing = &Progress{Schema: m.Schema, Name: m.Name, Adds: m.Adds, Stage: Backfilling}
		if m.Expand != nil {
			return m.Expand(tx)
		}
	case Backfilling:
		if ended, err := m.Backfill.run(tx, j.Doing); err != nil || !ended {
			return err
		}
		j.Doing.Stage = Backfilled
	case Backfilled:
		if isFinal {
			j.Require(m.Needs)
			j.Doing.Stage = Contracting
		}
	case Contracting:
		if ended, err := m.Contract.run(tx, j.Doing); err != nil || !ended {
			return err
		}
		j.Done, j.Doing = m.Schema, nil
	case Done:
	default:
		return fmt.Errorf("its journal has the unknown stage %q", j.Doing.Stage)
	}
	return nil
}

func (s Step[T]) run(tx T, p *Progress) (ended bool, err error) {
	var next []byte
	chunk := &Chunk{From: p.Checkpoint}
	if s != nil {
		if next, err = s(tx, chunk); err != nil {
			return false, err
		}
	}
	if next != nil && bytes.Equal(next, chunk.From) {
		return false, errors.New("it makes no progress")
	}
	p.Checkpoint, p.Rows, p.Failure = next, p.Rows+int64(chunk.rows), ""
	return next == nil, nil
}
