package kv

import (
	"context"
	"fmt"
	"math"

	"github.com/fedrelay/fedrelay/internal/migrate"
)

// Migration is one for the stores that have a schema. Its steps read and write
// as any transaction does.
type Migration struct {
	Of *Schema
	migrate.Migration[*Tx]
}

// Migrations are all that a release has, in order.
type Migrations []Migration

// Newest returns the latest schema that the release knows.
func (m Migrations) Newest() migrate.Needs { return m.UpTo(math.MaxInt) }

// UpTo returns the latest schema that is not past the given one.
func (m Migrations) UpTo(schema int) migrate.Needs {
	needs := migrate.Needs{Schema: migrate.First}
	for _, each := range m {
		if each.Schema <= schema {
			needs = each.Needs
		}
	}
	return needs
}

// Of returns those for one sort of store.
func (m Migrations) Of(schema *Schema) (list migrate.List[*Tx]) {
	for _, each := range m {
		if each.Of == schema {
			list = append(list, each.Migration)
		}
	}
	return list
}

// SetFinal says which schema the relay has finalized. A store is created at that
// one, so that the previous release can open it for as long as it can the others.
func (e *Engine) SetFinal(schema int) { e.final.Store(int64(schema)) }

// Final returns what SetFinal was last given, or the first schema.
func (e *Engine) Final() int { return max(migrate.First, int(e.final.Load())) }

// Runner returns what migrates the store.
func (s *Store) Runner() migrate.Runner[*Tx] {
	return migrate.Runner[*Tx]{Store: migrating{s}, Migrations: s.migrations}
}

// migrating is a [migrate.Store].
type migrating struct{ *Store }

// Lock has only this process to think of, since Pebble locks out any other.
func (s migrating) Lock(ctx context.Context) (unlock func(), err error) {
	select {
	case s.migrating <- struct{}{}:
		return func() { <-s.migrating }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Journal opens only a store that has never been open.
func (s migrating) Journal() (migrate.Journal, error) {
	if s.journal.Load() == nil {
		if err := s.begin(); err != nil {
			return migrate.Journal{}, err
		}
		s.end()
	}
	return *s.journal.Load(), s.Err()
}

// Update stamps a new need before it commits, and the end of a migration after.
func (s migrating) Update(fn func(*Tx, *migrate.Journal) error) error {
	var before, after migrate.Journal
	err := s.update(byEngine, func(tx *Tx) error {
		before = tx.journal
		if before.Doing != nil {
			tx.journal.Doing = new(*before.Doing) // Views share it.
		}
		withdrawn := tx.batch.Count()
		if err := fn(tx, &tx.journal); err != nil || tx.Failed() {
			return err
		}
		if err := tx.requireReversible(withdrawn); err != nil {
			return err
		}
		after = tx.journal
		tx.Set(Key(journalTable), encodeJournal(after))
		return s.restamp(s.dir, before, migrate.Journal{Needs: after.Needs, Done: before.Done})
	})
	if err != nil || after.Done == before.Done {
		return err
	}
	if err := s.begin(); err != nil {
		return err
	}
	defer s.end()
	return s.restamp(s.dir, before, *s.journal.Load())
}

// requireReversible holds a migration that is not final to its word, in all but
// the first few writes of the transaction.
func (tx *Tx) requireReversible(skip uint32) error {
	for writes, i := tx.batch.Reader(), uint32(0); tx.journal.Tentative(); i++ {
		_, key, _, ok, err := writes.Next()
		if !ok {
			return err
		}
		if i >= skip && !tx.journal.Added(key) {
			return fmt.Errorf("it is reversible, and writes the key %x outside the tables that it adds", key)
		}
	}
	return nil
}

func (s migrating) Space() (size, free int64) { return s.DiskBytes(), s.engine.Room(s.dir) }

func (s migrating) Traffic() uint64 { return s.engine.traffic.Load() }

// Room returns how much can be written in dir before CheckSpace refuses.
func (e *Engine) Room(dir string) int64 {
	usage, err := e.cfg.Host.FS.GetDiskUsage(dir)
	if err != nil { // A file system that cannot say how full it is gets no guard.
		return math.MaxInt64
	}
	return max(0, int64(usage.AvailBytes)-e.space.minFree.Load())
}
