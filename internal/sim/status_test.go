package sim

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/fedrelay/fedrelay/relay/apiv1"
	"github.com/fedrelay/fedrelay/relay/client"
)

// awaitProblem gives a relay a minute to show a problem with all of these words.
// "person" is one of them if the problem needs a person.
func (r *Relay) awaitProblem(words ...string) {
	r.world.T.Helper()
	r.world.Within(time.Minute, fmt.Sprintf("%s shows a problem with %q", r.Domain, words), func() bool {
		return slices.ContainsFunc(r.Status().GetProblems(), func(p *apiv1.Problem) bool {
			text := fmt.Sprintln(p.GetSubject(), p.GetCause(), p.GetFix(), map[bool]string{true: "person"}[p.GetNeedsPerson()])
			return !slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(text, word) })
		})
	})
}

func awaitHealthy(rs ...*Relay) {
	for _, r := range rs {
		r.world.T.Helper()
		r.world.Within(10*time.Second, r.Domain+" shows no problem", func() bool { return len(r.Status().GetProblems()) == 0 })
		for _, p := range r.Status().GetPeers() {
			same(r.world, "health", p.GetHealth(), "ok")
		}
	}
}

func TestStatusExplainsAFullMailboxOnBothSides(t *testing.T) {
	Run(t, func(w *World) {
		a, b := pair(w, "", "[inbound]\nmailbox_max_messages = 2")
		awaitHealthy(a, b)
		a.send(b, "box", numbered("m", 5)...)
		a.awaitProblem("peers/b.example", "MAILBOX_FULL", "inbound.mailbox_max_messages", "person")
		b.awaitProblem("peers/a.example", "mailbox here is full", "start the application", "person")
		a.send(b, "other", "flows")
		b.expect("other", "flows")
		same(w, "health, though another lane moves", a.Peer(b).GetHealth(), "stuck")
		b.expect("box", numbered("m", 5)...)
		awaitHealthy(a, b)
	})
}

func TestLinkThatMovesNothingIsNeverHealthy(t *testing.T) {
	Run(t, func(w *World) {
		a, b := pair(w, "", "")
		a.send(b, "box", "first")
		b.expect("box", "first")
		b.Process().SlowDown(40 * time.Second)
		a.send(b, "box", "second")
		time.Sleep(3 * time.Second)
		for range 300 {
			time.Sleep(100 * time.Millisecond)
			same(w, "health", a.Peer(b).GetHealth(), "stuck")
		}
		a.awaitProblem("no acknowledgement", "tell its operator", "person")
		b.Process().SlowDown(0)
		b.expect("box", "second")
		a.awaitDrained(b)
		awaitHealthy(a, b)
	})
}

func TestStatusFindsTheOneMailboxThatNobodyFetches(t *testing.T) {
	Run(t, func(w *World) {
		a, b := pair(w, "", "")
		a.send(b, "forgotten", "1")
		a.awaitDrained(b)
		b.Jump(2 * time.Hour)
		a.send(b, "served", "2")
		b.expect("served", "2")
		b.awaitProblem("no application has taken", "person")
		b.expect("forgotten", "1")
		awaitHealthy(a, b)
	})
}

func TestStatusShowsLimitsThatWereReachedUntilTheyAreRaised(t *testing.T) {
	Run(t, func(w *World) {
		a, b := pair(w, "[queue]\nmax_bytes = 150", "")
		terms{writers: relays(b)}.share()
		terms{writers: relays(a), more: "max_bytes = 1000"}.share()
		a.pause(b)
		a.send(b, "box", "1")
		_, err := a.Send(context.Background(), letters(b, "box", "2"))
		same(w, "refusal", client.Reason(err), "QUEUE_FULL")
		a.awaitProblem("QUEUE_FULL", "queue.max_bytes", "person")
		same(w, "refusal", a.refusalOf(putOf("k", string(noise(2000)))), "COLLECTION_FULL")
		a.awaitProblem("collections/notes", "max_bytes", "person")
		// Nothing is written after this.
		a.Disk().TestingSetDiskUsage(vfs.DiskUsage{AvailBytes: 1 << 20, TotalBytes: 1 << 40})
		a.awaitProblem("disk", "storage.min_free", "person")

		a.Disk().TestingSetDiskUsage(vfs.DiskUsage{AvailBytes: 1 << 39, TotalBytes: 1 << 40})
		terms{writers: relays(a)}.share()
		a.resume(b)
		awaitHealthy(a)
	})
}

func TestRatesFollowTheTraffic(t *testing.T) {
	Run(t, func(w *World) {
		a, b := pair(w, "", "")
		time.Sleep(time.Minute) // Nobody looks meanwhile.
		for _, id := range numbered("m", 80) {
			a.send(b, "box", id)
			time.Sleep(100 * time.Millisecond)
		}
		for _, rate := range []float64{a.Peer(b).GetAcceptedRate(), a.Peer(b).GetDeliveredRate(), b.Peer(a).GetReceivedRate()} {
			same(w, "messages a second", math.Round(rate), 10)
		}
		time.Sleep(7 * time.Second)
		same(w, "once idle", a.Peer(b).GetDeliveredRate(), 0)
	})
}
