package check

import (
	"fmt"
	"slices"
	"time"
)

// grace is how long the checker waits for what a relay does promptly: an ack
// that is on its way, a mark in the ledger, a delivery over a healthy link.
const grace = 5 * time.Second

// fault is something done to a machine that can explain what its relay shows.
type fault struct {
	relay string
	at    Moment
	kind  faultKind
	jump  time.Duration
	Rollback
	// store is set for damage, which lasts until a later moment.
	store string
	until Moment
}

type faultKind int

const (
	crashed faultKind = iota
	stopped
	jumped
	rolledBack
	filled
	freed
	damaged
)

// Rollback is an old copy put in place of a stopped relay's data.
type Rollback struct {
	// To is a moment just before the copy was made. Zero means a wipe.
	To Moment
	// Ledger says that the ledger went back too.
	Ledger bool
	// Announced says that the relay is told, as by a restore.
	Announced bool
	// Unfinished says that it may not have taken place.
	Unfinished bool
}

func (h *History) addFault(f fault, note string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	f.at = h.tick(line{relay: f.relay, note: note})
	h.faults = append(h.faults, f)
}

// Crashed records that a relay was killed or lost power. It must come before
// the relay starts again.
func (h *History) Crashed(relay string) { h.addFault(fault{relay: relay, kind: crashed}, "CRASHED") }

// Stopped is Crashed for a clean shutdown.
func (h *History) Stopped(relay string) { h.addFault(fault{relay: relay, kind: stopped}, "STOPPED") }

// Jump moves a relay's wall clock, by calling move.
func (h *History) Jump(relay string, by time.Duration, move func(time.Duration)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	move(by)
	at := h.tick(line{relay: relay, note: fmt.Sprint("CLOCK JUMPS ", by)})
	h.faults = append(h.faults, fault{relay: relay, at: at, kind: jumped, jump: by})
}

// RolledBack records a rollback or a wipe.
func (h *History) RolledBack(relay string, r Rollback) {
	h.addFault(fault{relay: relay, kind: rolledBack, Rollback: r}, fmt.Sprintf("ROLLED BACK %+v", r))
}

// between returns a relay's faults of some kinds from one moment to another.
func (h *History) between(relay string, from, to Moment, kinds ...faultKind) (found []fault) {
	for _, f := range h.faults {
		if f.relay == relay && from <= max(f.at, f.until) && f.at <= to && slices.Contains(kinds, f.kind) {
			found = append(found, f)
		}
	}
	return found
}

// undoing returns the rollbacks up to a moment that may have taken from a relay
// something that it stored between from and by. A copy from before another
// rollback brings back that time, and so counts as well.
func (h *History) undoing(relay string, from, by, until Moment) []fault {
	return slices.DeleteFunc(h.between(relay, from, until, rolledBack), func(f fault) bool { return f.To >= by })
}

func (h *History) wasRolledBack(relay string, from, to Moment) bool {
	return len(h.between(relay, from, to, rolledBack)) > 0
}

func (h *History) elapsed(from, to Moment) time.Duration {
	last := Moment(len(h.lines) - 1)
	return h.lines[min(to, last)].elapsed - h.lines[min(from, last)].elapsed
}

// aged returns the most that anything can have aged between two moments, if it
// was timed by each of the relays' clocks in turn.
func (h *History) aged(from, to Moment, relays ...string) time.Duration {
	// Stored times are whole microseconds, and lifetimes on the wire milliseconds.
	age := h.elapsed(from, to) + time.Millisecond
	for _, relay := range relays {
		for _, f := range h.between(relay, from, to, jumped) {
			age += max(0, f.jump)
		}
	}
	return age
}

// drift is aged for what is forgotten after a jump in either direction.
func (h *History) drift(from, to Moment, relay string) time.Duration {
	age := h.aged(from, to)
	for _, f := range h.between(relay, from, to, jumped) {
		age += f.jump.Abs()
	}
	return age
}

// marked reports whether the ledger must have learnt of what a relay stored
// between two moments: the relay then ran for a while, or shut down cleanly.
func (h *History) marked(relay string, from, by Moment) bool {
	if h.wasDamaged(relay, "ledger/marks", 0, never) {
		return false
	}
	ends := h.between(relay, from, never, crashed, stopped)
	return len(ends) > 0 && ends[0].at > by && (ends[0].kind == stopped || h.elapsed(by, ends[0].at) >= grace)
}
