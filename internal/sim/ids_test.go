package sim

import (
	"fmt"
	"testing"
	"time"
)

func TestRepeatedSendHasNoEffect(t *testing.T) {
	Run(t, func(w *World) {
		a, b := pair(w, "", "")
		counts := func(mailbox string, ids ...string) string {
			res := a.post(letters(b, mailbox, ids...))
			return fmt.Sprint(res.GetAccepted(), res.GetDuplicates())
		}
		same(w, "twice in one call", counts("box", "1", "2", "1"), "2 1")
		same(w, "partly new", counts("box", "2", "3"), "1 1")
		same(w, "another mailbox", counts("other", "1"), "1 0")
		listed := letters(b, "other", "2", "1", "3", "2")
		listed.ListDuplicates = true
		same(w, "which ones", fmt.Sprint(a.post(listed).GetDuplicateIndexes()), "[1 3]")
		b.expect("box", "1", "2", "3")
		a.Kill()
		a.Start()
		same(w, "after delivery and a power cut", counts("box", "1", "2", "3"), "0 3")
		b.expect("box")
	})
}

// A sender that has forgotten an id sends it under a new number.
func TestReceiverKnowsIDsToo(t *testing.T) {
	Run(t, func(w *World) {
		a, b := pair(w, "[queue]\ndedup_window = '1s'", "")
		a.send(b, "box", "same", "changed")
		b.expect("box", "same", "changed")
		b.Kill()
		b.Start()
		again := letters(b, "box", "same", "changed", "new")
		again.Messages[1].Payload = []byte("something else")
		same(w, "accepted", a.post(again).GetAccepted(), 3)
		a.awaitDrained(b)
		same(w, "the duplicate", a.fate(b, "box", "same"), "DELIVERED")
		same(w, "the reused id", a.fate(b, "box", "changed"), "FAILED_PERMANENT ID_REUSED")
		b.expect("box", "new")
		same(w, "duplicates at the receiver", b.Peer(a).GetDuplicates(), 1)
	})
}

func TestIDsAreForgottenByAgeOrByCount(t *testing.T) {
	Run(t, func(w *World) {
		const tuning = "[queue]\ndedup_window = '1h'\ndedup_max_ids = 3"
		a, b := pair(w, tuning, tuning)
		for _, id := range numbered("m", 5) {
			a.send(b, "box", id)
			b.expect("box", id)
		}
		same(w, "past the count", a.fate(b, "box", "m1"), "NOT_FOUND")
		same(w, "within it", a.fate(b, "box", "m2"), "DELIVERED")
		a.send(b, "box", "m0")
		b.expect("box", "m0")

		a.Jump(time.Hour)
		b.Jump(time.Hour)
		a.awaitFate(b, "box", "m4", "NOT_FOUND")
		a.send(b, "box", "m4")
		b.expect("box", "m4")
	})
}

func TestSenderNeverForgetsWhatItHolds(t *testing.T) {
	Run(t, func(w *World) {
		a, b := pair(w, "[queue]\ndedup_window = '1h'\ndedup_max_ids = 3", "[inbound]\nmailbox_max_messages = 1")
		a.send(b, "stuck", "first", "held")
		for _, id := range numbered("m", 10) {
			a.send(b, "flowing", id)
			b.expect("flowing", id)
		}
		a.Jump(3 * time.Hour)
		time.Sleep(time.Second)
		a.Stop()
		a.Start()
		same(w, "those that passed it", a.fate(b, "flowing", "m9"), "NOT_FOUND")
		same(w, "duplicates", a.post(letters(b, "stuck", "held")).GetDuplicates(), 1)

		b.expect("stuck", "first", "held")
		same(w, "it can be traced once delivered", a.fate(b, "stuck", "held"), "DELIVERED")
		a.Jump(time.Hour)
		a.awaitFate(b, "stuck", "held", "NOT_FOUND")
	})
}
