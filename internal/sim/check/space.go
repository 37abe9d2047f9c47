package check

import (
	"slices"

	"github.com/fedrelay/fedrelay/relay/apiv1"
)

// Filled records that a relay's disk is about to run short of space.
func (h *History) Filled(relay string) { h.addFault(fault{relay: relay, kind: filled}, "DISK FILLED") }

// Freed records that it has room again.
func (h *History) Freed(relay string) { h.addFault(fault{relay: relay, kind: freed}, "DISK FREED") }

// mayBeFull reports whether a relay can have found its disk full between two moments.
func (h *History) mayBeFull(relay string, from, to Moment) bool {
	past := h.between(relay, 0, to, filled, freed)
	return len(past) > 0 && (past[len(past)-1].kind == filled || h.elapsed(past[len(past)-1].at, from) < grace)
}

// addsData reports whether a call is one that a full disk refuses.
func addsData(c *call) bool {
	switch req := c.req.(type) {
	case *apiv1.SendRequest:
		return true
	case *apiv1.WriteRequest:
		return slices.ContainsFunc(req.GetMutations(), func(m *apiv1.Mutation) bool { return !m.GetDelete() })
	}
	return false
}
