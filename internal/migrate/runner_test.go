package migrate_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"

	"github.com/fedrelay/fedrelay/internal/kv"
	"github.com/fedrelay/fedrelay/internal/migrate"
	"github.com/fedrelay/fedrelay/internal/refusal"
)

var bothKinds = map[string]func() *kv.Migration{"reversible": copying, "irreversible": moving}

// onWrite calls see before each change to the disk.
func onWrite(disk vfs.FS, see func(path string)) vfs.FS {
	return errorfs.Wrap(disk, errorfs.InjectorFunc(func(op errorfs.Op) error {
		if op.Kind.ReadOrWrite() == errorfs.OpIsWrite {
			see(op.Path)
		}
		return nil
	}))
}

// afterChunk has the backfill call then in each chunk, with its number from 1.
func afterChunk(m *kv.Migration, then func(n int) error) *kv.Migration {
	n, backfill := 0, m.Backfill
	m.Backfill = func(tx *kv.Tx, c *migrate.Chunk) ([]byte, error) {
		next, err := backfill(tx, c)
		n++
		return next, errors.Join(err, then(n))
	}
	return m
}

// halfway opens the book, and stops after the backfill's first chunk.
func halfway(t *testing.T, disk vfs.FS, m *kv.Migration, final int) *book {
	ctx, cancel := context.WithCancel(t.Context())
	b := open(t, disk, afterChunk(m, func(int) error { cancel(); return nil }))
	if err := b.Runner().Run(ctx, migrate.Stopped, final); !errors.Is(err, context.Canceled) || b.journal().Doing.Rows != 10 {
		t.Fatalf("got %v with %+v", err, b.journal().Doing)
	}
	return b
}

func TestACrashAtEveryWrite(t *testing.T) {
	for name, migration := range bothKinds {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			type crash struct {
				disk      *vfs.MemFS
				finalized bool
			}
			var (
				mu        sync.Mutex
				crashes   = map[string]crash{}
				finalized bool
			)
			disk, want := written(t)
			random := rand.New(rand.NewPCG(1, 1))
			b := open(t, onWrite(disk, func(string) {
				mu.Lock()
				defer mu.Unlock()
				for _, kept := range []int{0, 50} {
					left := disk.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: kept, RNG: random})
					crashes[fmt.Sprint(left, finalized)] = crash{left, finalized} // Many leave the same files.
				}
			}), migration())
			b.migrate(migrate.Serving, 1)
			mu.Lock()
			finalized = true
			mu.Unlock()
			b.migrate(migrate.Serving, 2)
			b.close()

			stages := map[migrate.Stage]bool{}
			for _, c := range crashes {
				// The previous release runs, or is locked out, but never reads wrongly.
				old, err := openBook(t, c.disk.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: 100, RNG: random}), "", nil)
				_, lockedOut := errors.AsType[*migrate.TooNewError](err)
				if !lockedOut || !c.finalized {
					old.must(err)
					old.must(old.write(nil))
					old.requireTables(want, pages{})
					old.close()
				}

				chunks := 0
				b := open(t, c.disk, afterChunk(migration(), func(int) error { chunks++; return nil }))
				j, left := b.journal(), 0
				switch stages[j.Stage(2)] = true; j.Stage(2) {
				case migrate.Waiting:
					left = 3
				case migrate.Backfilling:
					left = 3 - int(j.Doing.Rows/10)
				default:
				}
				if !lockedOut { // Or the store itself knows that it is final.
					b.migrate(migrate.Serving, 2)
				}
				b.migrate(migrate.Serving, 1)
				b.requireTables(pages{}, want)
				if b.close(); chunks != left {
					t.Fatalf("from %+v it took %d chunks, want %d", j.Doing, chunks, left)
				}
			}
			if t.Logf("%d crashes", len(crashes)); len(stages) != 5 {
				t.Errorf("the crashes fell only in %v", stages)
			}
		})
	}
}

// Every chunk is followed by requests, to both sides of its checkpoint.
func TestRequestsDuringTheBackfill(t *testing.T) {
	for name, migration := range bothKinds {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				disk, want := written(t)
				var requests atomic.Int64
				var atChunk []int64
				b := open(t, disk, afterChunk(migration(), func(int) error { atChunk = append(atChunk, requests.Load()); return nil }))
				defer b.close()
				b.must(b.write(nil))
				traffic := b.Runner()
				traffic.Store = busy{traffic.Store, new(atomic.Uint64)}
				done := make(chan error)
				go func() { done <- traffic.Run(t.Context(), migrate.Serving, 2) }()
				for random := rand.New(rand.NewPCG(1, 1)); b.journal().Done == 0; requests.Add(1) {
					change := pages{random.Uint64N(manyPages + 3): strings.Repeat("ab", random.IntN(3))}
					b.must(b.write(change))
					want = want.with(change)
					page := random.Uint64N(manyPages)
					if text, err := b.read(page); err != nil || string(text) != want[page] {
						t.Fatalf("page %d is %q (%v), want %q", page, text, err, want[page])
					}
					time.Sleep(20 * time.Microsecond)
				}
				b.must(<-done)
				b.requireTables(pages{}, want)
				for i := 1; i < len(atChunk); i++ {
					if atChunk[i]-atChunk[i-1] < 40 {
						t.Errorf("the chunks came after %v requests", atChunk)
					}
				}
			})
		})
	}
}

// busy has traffic even before the test's first request.
type busy struct {
	migrate.Store[*kv.Tx]
	n *atomic.Uint64
}

func (b busy) Traffic() uint64 { return b.n.Add(1) }

func TestItRestsOnlyForTraffic(t *testing.T) {
	for _, traffic := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			disk, _ := written(t)
			var other *kv.Store
			b := open(t, disk, afterChunk(copying(), func(int) error {
				time.Sleep(10 * time.Millisecond)
				if traffic {
					return other.View(func(*kv.Tx) error { return nil })
				}
				return nil
			}))
			defer b.close()
			other, err := b.engine.Store("other", "/data/other", oldSchema)
			b.must(err)
			start, want := time.Now(), map[bool]time.Duration{false: 30 * time.Millisecond, true: 150 * time.Millisecond}[traffic]
			if b.migrate(migrate.Serving, 1); time.Since(start) != want {
				t.Errorf("with traffic %v, three chunks of 10 ms took %v, want %v", traffic, time.Since(start), want)
			}
		})
	}
}

// The two releases take turns at random, and each checks all that the other left.
func TestOldAndNewSideBySide(t *testing.T) {
	disk, want := written(t)
	random := rand.New(rand.NewPCG(2, 2))
	change := func(b *book) {
		changes := pages{random.Uint64N(10): "", random.Uint64N(10): fmt.Sprint(random.Int()), random.Uint64N(manyPages): "late"}
		b.must(b.write(changes))
		want = want.with(changes)
	}
	for round := range 6 {
		var next *book
		if round%2 == 0 {
			next = halfway(t, disk, copying(), 1)
		} else {
			next = open(t, disk, copying())
			next.migrate(migrate.Serving, 1)
			next.requireTables(want, want)
		}
		change(next)
		progress := *next.journal().Doing
		next.close()

		old := open(t, disk, nil)
		if _, err := old.read(0); err != nil || old.journal().Doing.Rows != progress.Rows {
			t.Fatalf("a read gave %v, and left %+v", err, old.journal())
		}
		change(old)
		old.requireTables(want, pages{}) // What it deletes is in no other table.
		old.close()
	}
	next := open(t, disk, copying())
	next.migrate(migrate.Serving, 2)
	next.requireTables(pages{}, want)
	next.close()
}

func TestATooNewStoreIsRefusedUntouched(t *testing.T) {
	disk, want := written(t)
	next := open(t, disk, copying())
	next.migrate(migrate.Stopped, 2)
	next.close()
	refused := func(fs vfs.FS) {
		t.Helper()
		_, err := openBook(t, fs, "", nil)
		if err == nil || err.Error() != "the store book has schema 2, and this release knows up to 1; it needs fedrelay 2.0 or later" {
			t.Fatalf("got %v", err)
		}
	}
	untouched := onWrite(disk, func(path string) {
		if strings.HasPrefix(path, "/data") {
			t.Errorf("%s was written", path)
		}
	})
	refused(untouched)

	// Without a stamp that verifies the journal decides, and the right release mends it.
	stamp := "/data/book/SCHEMA"
	for _, text := range []string{"", `{"needs":{"schema":3,"release":"2.0"},"done":2}` + "\n00000000\n"} {
		f, err := disk.Create(stamp, vfs.WriteCategoryUnspecified)
		next.must(err)
		_, err = f.Write([]byte(text))
		next.must(errors.Join(err, f.Close()))
		refused(disk)
		next = open(t, disk, copying())
		next.requireTables(pages{}, want)
		next.close()
		refused(untouched)
	}
}

func TestAnIrreversibleMigrationWaitsToBeFinalized(t *testing.T) {
	disk, want := written(t)
	b := open(t, disk, moving())
	defer b.close()
	b.migrate(migrate.Stopped, 1)
	b.requireTables(want, pages{})
}

func TestAReversibleMigrationIsHeldToIt(t *testing.T) {
	disk, want := written(t)
	m := moving()
	m.Reversible = true
	b := open(t, disk, m)
	defer b.close()
	if err := b.Runner().Run(t.Context(), migrate.Stopped, 1); err == nil || !strings.Contains(err.Error(), "outside the tables that it adds") {
		t.Fatalf("got %v", err)
	}
	b.requireTables(want, pages{})
}

func TestAnOfflineMigrationServesNothingHalfway(t *testing.T) {
	disk, want := written(t)
	m := copying()
	m.Online = false
	b := halfway(t, disk, m, 1)
	defer b.close()
	_, err := b.read(0)
	if refusal.ReasonOf(err) != refusal.ReadOnly || refusal.ReasonOf(b.write(pages{1: "x"})) != refusal.ReadOnly || b.Err() != nil {
		t.Fatalf("got %v, and the store has %v", err, b.Err())
	}
	if err := b.Runner().Run(t.Context(), migrate.Serving, 1); !errors.Is(err, migrate.ErrOffline) {
		t.Fatalf("got %v", err)
	}
	b.migrate(migrate.Starting, 1)
	b.requireTables(want, want)
}

func TestAFailureIsJournaledAndTriedAtTheStart(t *testing.T) {
	disk, want := written(t)
	broken := errors.New("page 15 is odd")
	b := open(t, disk, afterChunk(copying(), func(n int) error { return map[int]error{2: broken}[n] }))
	if err := b.Runner().Run(t.Context(), migrate.Serving, 1); !errors.Is(err, broken) {
		t.Fatalf("got %v", err)
	}
	b.close()
	b = open(t, disk, copying())
	defer b.close()
	if p := b.journal().Doing; p.Failure != broken.Error() || p.Rows != 10 || len(b.table(newTable)) != 10 {
		t.Fatalf("the journal has %+v", p)
	}
	b.migrate(migrate.Starting, 1) // It leaves the rest to be done while serving.
	if p := b.journal().Doing; p.Failure != "" || p.Rows != 20 {
		t.Fatalf("the journal has %+v", p)
	}
	b.migrate(migrate.Serving, 1)
	b.requireTables(want, want)
}

func TestAnotherBuildsMigration(t *testing.T) {
	other := copying()
	other.Name = "another"
	disk, want := written(t)
	halfway(t, disk, copying(), 1).close()
	b := open(t, disk, other)
	b.migrate(migrate.Serving, 1)
	if b.requireTables(want, want); b.journal().Doing.Rows != manyPages || b.journal().Doing.Name != "another" {
		t.Errorf("it did not start over: %+v", b.journal().Doing)
	}
	b.close()

	disk, _ = written(t)
	halfway(t, disk, moving(), 2).close()
	b = open(t, disk, other)
	defer b.close()
	if _, err := b.read(0); refusal.ReasonOf(err) != refusal.ReadOnly || b.Runner().Run(t.Context(), migrate.Stopped, 2) == nil {
		t.Errorf("a final one was taken over: %v", err)
	}
}

// small is a disk with as much free space as the test says.
type small struct {
	vfs.FS
	free *atomic.Uint64
}

func (s small) GetDiskUsage(string) (vfs.DiskUsage, error) {
	return vfs.DiskUsage{AvailBytes: s.free.Load()}, nil
}

func TestItWaitsForSpace(t *testing.T) {
	disk, want := written(t)
	free := new(atomic.Uint64)
	b := open(t, small{disk, free}, afterChunk(copying(), func(n int) error {
		if n == 1 {
			free.Store(0)
		}
		return nil
	}))
	defer b.close()
	for _, step := range []struct {
		free uint64
		rows int
	}{{uint64(b.DiskBytes() - 1), 0}, {1 << 30, 10}} {
		free.Store(step.free)
		if err := b.Runner().Run(t.Context(), migrate.Serving, 2); !errors.Is(err, migrate.ErrNoSpace) || len(b.table(newTable)) != step.rows {
			t.Fatalf("with %d free: %v, and %d rows", step.free, err, len(b.table(newTable)))
		}
	}
	free.Store(1 << 30)
	b.migrate(migrate.Serving, 1)
	free.Store(0) // A contract needs none.
	b.migrate(migrate.Serving, 2)
	b.requireTables(pages{}, want)
}

func TestOneRunnerAtATime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		disk, _ := written(t)
		b := open(t, disk, copying())
		defer b.close()
		unlock, err := b.Runner().Store.Lock(t.Context())
		b.must(err)
		done := make(chan error)
		go func() { done <- b.Runner().Run(t.Context(), migrate.Serving, 2) }()
		if synctest.Wait(); b.journal().Stage(2) != migrate.Waiting {
			t.Error("it ran beside the holder of the lock")
		}
		unlock()
		if b.must(<-done); b.journal().Stage(2) != migrate.Done {
			t.Error("it did not run after")
		}
	})
}

// A copy is of the previous schema until the migration is final, and resumes after.
func TestACopyOfAStoreThatIsMigrating(t *testing.T) {
	copyOf := func(from *book, release *kv.Migration) (*vfs.MemFS, error) {
		disk := vfs.NewMem()
		to := open(t, disk, release)
		defer to.close()
		return disk, to.Import(func(add func(key, value []byte)) error {
			return from.Export(func(key, value []byte) error { add(key, value); return nil })
		})
	}
	disk, want := written(t)
	from := halfway(t, disk, copying(), 1)
	copied, err := copyOf(from, nil)
	from.must(err)
	from.close()
	to := open(t, copied, nil)
	to.requireTables(want, pages{})
	to.close()

	disk, _ = written(t)
	from = halfway(t, disk, moving(), 2)
	defer from.close()
	if _, err := copyOf(from, nil); !errors.As(err, new(*migrate.TooNewError)) {
		t.Errorf("the previous release got %v", err)
	}
	copied, err = copyOf(from, moving())
	from.must(err)
	to = open(t, copied, moving())
	defer to.close()
	to.migrate(migrate.Serving, 1)
	to.requireTables(pages{}, want)
}

func TestARepairInTheMiddleOfAMigration(t *testing.T) {
	for name, c := range map[string]struct {
		migration func() *kv.Migration
		final     int
		after     migrate.Stage
	}{"starts over": {copying, 1, migrate.Waiting}, "resumes a final one": {moving, 2, migrate.Backfilling}} {
		t.Run(name, func(t *testing.T) {
			disk, want := written(t)
			b := halfway(t, disk, c.migration(), c.final)
			_ = b.View(func(tx *kv.Tx) error { tx.Corrupt(errors.New("planted")); return nil })
			repair, err := b.Repair(t.Context(), kv.Owner{Audit: func(*kv.Audit) {}, Mend: func(*kv.Mending) {}})
			b.must(err)
			b.must(repair.Install())
			b.close()
			b = open(t, disk, c.migration())
			defer b.close()
			if stage := b.journal().Stage(2); stage != c.after {
				t.Errorf("it is %s", stage)
			}
			b.migrate(migrate.Serving, 2)
			b.requireTables(pages{}, want)
		})
	}
}
