package trial

import (
	"time"

	"github.com/fedrelay/fedrelay/internal/sim"
)

// mounts are a machine's disks: the ledger has one of its own.
var mounts = []string{sim.Dir, sim.Dir + "/ledger"}

// fullness is whether another program has filled one of a machine's disks.
type fullness struct {
	full bool
	// roomySince is when the relay last started, or got its space back.
	roomySince time.Time
}

// fillDisk leaves little or nothing free, or else gives the space back. The relay
// is first allowed the moment that it needs to take its reserve.
func (s *storm) fillDisk(m *machine) {
	switch {
	case m.full:
		s.freeDisk(m)
	case m.Running() && !m.Process().Crashed() && time.Since(m.roomySince) > time.Second:
		m.full = true
		s.history.Filled(m.Domain)
		m.SetFree(pick(s.dice, mounts[0], mounts[0], mounts[1]), pick[int64](s.dice, 0, 0, 16<<10, 100<<20))
		if s.chance(0.4) {
			pick(s.dice, s.restart, s.cutPower, s.crashAtWrite)(m)
		}
	}
}

func (s *storm) freeDisk(m *machine) {
	for _, dir := range mounts {
		m.SetFree(dir, sim.Plenty)
	}
	if m.full {
		m.fullness = fullness{roomySince: time.Now()}
		s.history.Freed(m.Domain)
	}
}
