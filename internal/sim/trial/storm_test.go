package trial

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/fedrelay/fedrelay/internal/node"
	"github.com/fedrelay/fedrelay/internal/sim"
	"github.com/fedrelay/fedrelay/internal/sim/check"
)

// machine is a relay, with the faults that are in store for it.
type machine struct {
	*sim.Relay
	process atomic.Pointer[sim.Process]
	fuse    atomic.Pointer[fuse]

	syncDelay time.Duration
	restartAt time.Time
	copies    []diskCopy
	fullness
	wound *wound
}

// fuse crashes a process at a write to come, be that during its next start.
type fuse struct {
	writes    atomic.Int64
	syncsOnly bool
	how       sim.Crash
}

type diskCopy struct {
	made check.Moment
	disk *vfs.MemFS
}

// storm is the faults of one seed. It runs on the test's goroutine.
type storm struct {
	*trial
	dice
	machines []*machine
	victims  []*machine
	faults   []func(*machine)
}

func newStorm(t *trial, d dice) *storm {
	s := &storm{trial: t, dice: d}
	for _, r := range t.relays {
		m := &machine{Relay: r}
		s.freeDisk(m)
		r.OnWrite = func(p *sim.Process, w sim.Write) error {
			if f := m.fuse.Load(); f != nil && (w.Op == "sync" || !f.syncsOnly) && f.writes.Add(-1) == 0 {
				t.history.Note(r.Domain, "fails at %v", w)
				t.crash(r.Domain, p, f.how)
			}
			return nil
		}
		if s.machines = append(s.machines, m); !slices.Contains(t.settings.Spared, r.Domain) {
			s.victims = append(s.victims, m)
		}
	}
	// Each kind of fault excuses something, and some get in the way of others.
	// So a seed has only a few kinds, and many of each.
	s.faults = some(d, []func(*machine){
		s.impair, s.partition, s.cutPower, s.crashAtWrite, s.failSync, s.slowDisk, s.restart,
		s.fillDisk, s.fillDisk,
		s.jumpClock, s.longOutage, s.wipe, s.rollBack, s.rollBack, s.backUpOrRestore,
		s.flipBits, s.flipBits, s.inspect,
	}, 2, 7)
	s.victims = some(d, s.victims, 1, len(s.victims))
	return s
}

// rage strikes until the storm is over, and keeps starting the relays again.
func (s *storm) rage() {
	const tick = 100 * time.Millisecond
	rate := pick(s.dice, 0.05, 0.1, 0.25)
	for range stormLength / tick {
		time.Sleep(tick)
		for _, m := range s.machines {
			if m.Running() && m.Process().Crashed() {
				s.stop(m.Relay)
			}
			if s.treat(m, false); !m.Running() && !time.Now().Before(m.restartAt) {
				s.start(m)
			}
		}
		if m := pick(s.dice, s.victims...); s.chance(0.1) && m.Running() && m.wound == nil {
			m.copies = append(m.copies, diskCopy{s.history.Note(m.Domain, "COPIED"), m.Snapshot()})
		}
		if m := pick(s.dice, s.victims...); s.chance(rate) && m.wound == nil {
			pick(s.dice, s.faults...)(m)
		}
	}
	for _, m := range s.machines {
		m.fuse.Store(nil)
		s.freeDisk(m)
	}
	s.treatAll()
}

func (s *storm) start(m *machine) {
	s.history.Note(m.Domain, "STARTS")
	m.Start()
	m.roomySince = time.Now()
	m.Process().SlowDown(m.syncDelay)
	m.process.Store(m.Process())
}

func (s *storm) other(m *machine) *machine {
	return pick(s.dice, slices.DeleteFunc(slices.Clone(s.machines), func(o *machine) bool { return o == m })...)
}

func (s *storm) setPath(from, to *machine, p sim.Path) {
	s.history.Note(from.Domain, "PATH to %s %+v", to.Domain, p)
	s.Net.SetPath(from.Domain, to.Domain, p)
}

// impair loses, repeats, reorders and delays a relay's packets, or stops that.
func (s *storm) impair(m *machine) {
	var p sim.Path
	if s.chance(0.75) {
		p = sim.Path{
			Loss: pick(s.dice, 0, 0.05, 0.3), Duplication: pick(s.dice, 0, 0.3),
			Delay: s.upTo(100 * time.Millisecond), Jitter: s.upTo(100 * time.Millisecond),
		}
	}
	for _, other := range s.machines {
		if other != m {
			s.setPath(m, other, p)
			s.setPath(other, m, p)
		}
	}
}

// partition cuts or mends each direction of one path by itself.
func (s *storm) partition(m *machine) {
	other := s.other(m)
	s.setPath(m, other, sim.Path{Cut: s.chance(0.5)})
	s.setPath(other, m, sim.Path{Cut: s.chance(0.5)})
}

func (s *storm) anyCrash() sim.Crash {
	return pick(s.dice, sim.PowerCut, sim.TornPowerCut, sim.SIGKILL)
}

func (s *storm) cutPower(m *machine) {
	s.crash(m.Domain, m.Process(), s.anyCrash())
	s.stop(m.Relay)
	m.restartAt = time.Now().Add(s.upTo(2 * time.Second))
}

func (s *storm) crashAtWrite(m *machine) {
	f := &fuse{how: s.anyCrash()}
	f.writes.Store(1 + s.Int64N(60))
	if m.fuse.Store(f); s.chance(0.3) {
		s.restart(m)
	}
}

// failSync lets a sync take its time and then fail. The process ends there, and
// any part of what it was to cover may be on the disk.
func (s *storm) failSync(m *machine) {
	s.slowDisk(m)
	f := &fuse{syncsOnly: true, how: pick(s.dice, sim.PowerCut, sim.TornPowerCut)}
	f.writes.Store(1 + s.Int64N(10))
	m.fuse.Store(f)
}

func (s *storm) slowDisk(m *machine) {
	m.syncDelay = pick(s.dice, 5*time.Millisecond, 30*time.Millisecond, 150*time.Millisecond)
	s.history.Note(m.Domain, "SYNCS TAKE %v", m.syncDelay)
	m.Process().SlowDown(m.syncDelay)
}

func (s *storm) restart(m *machine) {
	s.stop(m.Relay)
	m.restartAt = time.Now().Add(s.upTo(time.Second))
}

// halt stops a relay one way or the other, and makes room for the work on its disk.
func (s *storm) halt(m *machine) {
	s.freeDisk(m)
	pick(s.dice, s.restart, s.cutPower)(m)
}

func (s *storm) jumpClock(m *machine) {
	by := pick(s.dice, time.Second, time.Hour, 2*day, 10*day, 3650*day)
	s.history.Jump(m.Domain, pick(s.dice, by, -by), m.Jump)
}

func (s *storm) longOutage(m *machine) {
	s.halt(m)
	for _, each := range s.machines {
		s.history.Jump(each.Domain, 31*day, each.Jump)
	}
}

func (s *storm) wipe(m *machine) {
	s.halt(m)
	r := check.Rollback{Ledger: s.chance(0.5)}
	m.Remove(directories(r)...)
	s.history.RolledBack(m.Domain, r)
}

func (s *storm) rollBack(m *machine) {
	if len(m.copies) == 0 {
		return
	}
	s.halt(m)
	old := pick(s.dice, m.copies...)
	r := check.Rollback{To: old.made, Ledger: s.chance(0.4)}
	m.PutBack(old.disk, directories(r)...)
	s.history.RolledBack(m.Domain, r)
	// After a wipe, the old data may find no ledger.
	if _, err := m.Disk().Stat(sim.Dir + "/ledger/marks"); err != nil {
		s.history.Note(m.Domain, "LEDGER REBUILT")
		if _, err := node.RebuildLedger(context.Background(), m.Host(), sim.Dir, m.Options.Log); err != nil {
			s.T.Fatal(err)
		}
	}
}

// backUpOrRestore restores a relay if it has a backup, and else makes one. The
// fuse burns through a restore, which leaves the old state or the new.
func (s *storm) backUpOrRestore(m *machine) {
	old, ok := s.backups[m.Domain]
	if s.halt(m); !ok || s.chance(0.2) {
		s.takeBackup(m.Relay)
		return
	}
	s.history.RolledBack(m.Domain, check.Rollback{To: old.made, Announced: true, Unfinished: m.fuse.Load() != nil})
	if err := s.restore(m.Relay); err != nil {
		s.T.Fatal(err)
	}
}

func directories(r check.Rollback) []string {
	if r.Ledger {
		return []string{"data", "ledger"}
	}
	return []string{"data"}
}
