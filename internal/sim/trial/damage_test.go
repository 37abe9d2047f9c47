package trial

import (
	"slices"
	"strings"
	"time"

	"github.com/fedrelay/fedrelay/internal/sim"
	"github.com/fedrelay/fedrelay/relay/apiv1"
)

// wound is damage to one of a machine's stores, which an operator has yet to see to.
// Meanwhile the machine's files are neither copied nor replaced.
type wound struct {
	subject string
	due     time.Time
	heal    func()
}

// flipBits damages a store, under its relay or between two runs of that.
func (s *storm) flipBits(m *machine) {
	subjects := []string{"local", "ledger/marks", "peers/" + s.other(m).Domain, "peers/" + s.other(m).Domain}
	for name := range s.settings.Collections {
		subjects = append(subjects, "collections/"+name)
		// Until a relay has started, its ledger may have the only copy of a deletion.
		if m.Running() && !m.Process().Crashed() {
			subjects = append(subjects, "ledger/collections/"+name)
		}
	}
	slices.Sort(subjects)
	subject := pick(s.dice, subjects...)
	if s.chance(0.5) {
		s.halt(m)
	}
	if s.chance(0.3) { // That may be during the repair.
		s.crashAtWrite(m)
	}
	files := m.Files(subject)
	if len(files) == 0 {
		return
	}
	m.wound = &wound{subject, time.Now().Add(s.upTo(2 * time.Second)), s.history.Damaged(m.Domain, subject)}
	for range pick(s.dice, 1, 1, 3) {
		// Of two files the larger, since most of the small ones hold no rows.
		f := slices.MaxFunc([]sim.File{pick(s.dice, files...), pick(s.dice, files...)}, func(a, b sim.File) int { return int(a.Size - b.Size) })
		bit := s.Int64N(8 * f.Size)
		s.history.Note(m.Domain, "FLIPS bit %d of %v", bit, f)
		m.FlipBit(f.Path, bit)
	}
}

// treat repairs a machine's wound if that is due, running or not. After a crash on
// the way, it is due again.
func (s *storm) treat(m *machine, now bool) {
	w := m.wound
	if w == nil || !now && time.Now().Before(w.due) {
		return
	}
	s.freeDisk(m) // A repair takes room.
	repair, err := m.Repair(w.subject)
	s.history.Note(m.Domain, "REPAIR %v (%v)", repair, err)
	if err != nil {
		if m.Running() && !m.Process().Crashed() || !m.Running() && m.fuse.Load() == nil {
			s.T.Fatal(err)
		}
		return
	}
	s.T.Logf("the repair of %s was %s", w.subject, repair.GetOutcome())
	if m.wound = nil; m.Running() { // The checker is to see the incident before anything can take it.
		_, _ = call(s.trial, m.Domain, m.Client.Status, &apiv1.StatusRequest{})
	}
	w.heal()
}

// inspect checks a machine's stores, which nothing but damage may leave unsound.
func (s *storm) inspect(m *machine) {
	s.freeDisk(m)
	unsound, err := m.Unsound()
	s.history.Note(m.Domain, "CHECKED (%v)", err)
	for _, c := range unsound {
		if err == nil {
			s.T.Errorf("%s has had no damage, and its check finds %v: %s", m.Domain, c.GetSubject(), strings.Join(c.GetFaults(), ", "))
		}
	}
}

// treatAll sees to every wound, once no more crashes are to come.
func (s *storm) treatAll() {
	for _, m := range s.machines {
		if m.Running() && m.Process().Crashed() {
			s.stop(m.Relay)
		}
		s.treat(m, true)
	}
}
