package sim

import (
	"bytes"
	"fmt"
	"testing"
	"time"
)

// sendNoise sends messages that do not compress.
func (r *Relay) sendNoise(to *Relay, size int, ids ...string) {
	req := letters(to, "box", ids...)
	for _, m := range req.GetMessages() {
		m.Payload = noise(size)
	}
	r.post(req)
}

func TestLimitedSenderWaitsAndSendsNothingTwice(t *testing.T) {
	// Each takes about 20 s, which is many timeouts.
	for _, c := range []struct {
		limit       string
		count, size int
	}{
		{"messages_per_second = 50", 1000, 1000},
		{"messages_per_second = 1", 21, 20_000},
		{"bytes_per_second = 20_000", 400, 920},
		{"bytes_per_second = 20_000", 5, 100_000}, // Each is five seconds' worth.
	} {
		for _, table := range []string{"outbound", "inbound"} {
			t.Run(fmt.Sprint(table, c), func(t *testing.T) {
				Run(t, func(w *World) {
					const touchy = "[retry]\ntimeout = '2s'\n[breaker]\nfailures = 1\n"
					tuning := map[string]string{table: "[" + table + "]\n" + c.limit}
					a, b := pair(w, touchy+tuning["outbound"], touchy+tuning["inbound"])
					time.Sleep(time.Second) // Of two simultaneous dials, one is dropped with what it carries.
					w.SetPaths(a, b, Path{Delay: 20 * time.Millisecond})
					start, before, ids := time.Now(), w.Net.BytesSent(a.Domain, b.Domain), numbered("m", c.count)
					a.sendNoise(b, c.size, ids...)
					for time.Sleep(time.Second); a.Peer(b).GetQueued() > 1; time.Sleep(200 * time.Millisecond) {
						s := a.Peer(b)
						same(w, "status", fmt.Sprintln(s.GetState(), s.GetHealth(), s.GetBusyLanes()), "connected degraded 0\n")
						same(w, "a person is needed", a.Status().GetProblems()[0].GetNeedsPerson(), false)
					}
					a.awaitDrained(b)
					took, cost := time.Since(start), float64(w.Net.BytesSent(a.Domain, b.Domain)-before)/float64(c.count*c.size)
					same(w, fmt.Sprint(took, " is about 20 s"), 19*time.Second < took && took < 21*time.Second, true)
					same(w, fmt.Sprint(cost, " bytes crossed for each, which is about one"), cost < 1.25, true)
					same(w, "links that went down", bytes.Count(w.Log(), []byte("link down")), 0)
					b.expect("box", ids...)
					awaitHealthy(a, b)
				})
			})
		}
	}
}

func TestRateLimitsReloadAndLeaveRecordsAlone(t *testing.T) {
	for _, table := range []string{"outbound", "inbound"} {
		t.Run(table, func(t *testing.T) {
			Run(t, func(w *World) {
				a, b := pair(w, "", "")
				terms{writers: relays(a, b)}.share()
				limit := func(value string) {
					at, of := a, b
					if table == "inbound" {
						at, of = b, a
					}
					at.SetPeer(of, "["+table+"]\nbytes_per_second = "+value)
					time.Sleep(100 * time.Millisecond)
				}
				limit("10")
				a.sendNoise(b, 10_000, "1", "2", "3")
				a.putAll(numbered("k", 100), string(noise(1000)))
				w.Within(2*time.Second, "the records arrive", func() bool { return b.replica().GetRecords() == 100 })
				b.send(a, "box", "the other way")
				a.expect("box", "the other way")
				same(w, "queued", a.Peer(b).GetQueued(), 2)
				a.awaitProblem("rate limit", "["+table+"]")

				limit("'unlimited'")
				same(w, "queued", a.Peer(b).GetQueued(), 0)
				b.expect("box", "1", "2", "3")
				awaitHealthy(a, b)
				same(w, "links that were made", bytes.Count(w.Log(), []byte("link up")), 2)
			})
		})
	}
}

func TestReceiverEnforcesALimitThatTheSenderHasNotHeardOf(t *testing.T) {
	Run(t, func(w *World) {
		a, b := pair(w, "[retry]\ntimeout = '3s'\n[batch]\nmax_messages = 30", "")
		w.Net.SetPath(b.Domain, a.Domain, Path{Delay: 300 * time.Millisecond})
		b.SetPeer(a, "[inbound]\nmessages_per_second = 10")
		start, ids := time.Now(), numbered("m", 100)
		a.send(b, "box", ids[:20]...)
		a.send(b, "other", "x")
		a.send(b, "box", ids[20:]...)
		b.awaitProblem("it sends more than 10 messages a second")
		for a.Peer(b).GetQueued() > 0 && time.Since(start) < time.Minute {
			same(w, "within the limit", float64(b.Peer(a).GetInbox()) <= 11+10*time.Since(start).Seconds(), true)
			time.Sleep(100 * time.Millisecond)
		}
		same(w, fmt.Sprint(time.Since(start), " is not much over 10 s"), time.Since(start) < 15*time.Second, true)
		b.expect("box", ids...)
		b.expect("other", "x")
		same(w, "links that went down", bytes.Count(w.Log(), []byte("link down")), 0)
	})
}
