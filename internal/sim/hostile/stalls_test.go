package hostile

import (
	"io"
	"testing"
	"time"
)

// Each hello closes the breaker. That must not let a peer that takes nothing
// be dialled at the shortest interval for ever.
func TestPeerThatNeverAcks(t *testing.T) {
	const (
		timeout, initial = 4 * time.Second, time.Second
		tuning           = "[retry]\ntimeout = '4s'\ninitial = '1s'\nmax = '1h'\n[breaker]\nfailures = 2"
	)
	for name, c := range map[string]struct {
		streams int64 // that the victim may open
		then    func(*link)
	}{
		"reads everything": {8, func(l *link) {
			in := l.accept(messagesStream)
			l.workers.Go(func() { _, _ = io.Copy(io.Discard, in.raw) })
		}},
		"reads nothing":                {8, func(*link) {}},
		"allows no stream for batches": {1, func(*link) {}},
	} {
		t.Run(name, func(t *testing.T) {
			play(t, tuning, func(s *stage) {
				s.queue(40<<10, "a", "b", "c")
				s.rogue.quic.MaxIncomingStreams = c.streams
				s.rogue.quic.InitialStreamReceiveWindow, s.rogue.quic.MaxStreamReceiveWindow = 32<<10, 32<<10
				listener, err := s.rogue.transport.Listen(s.rogue.tls, s.rogue.quic)
				s.must(err)
				s.victim.SetCard(s.rogue.card("rogue.example:7443"), tuning)

				var failedAt time.Time
				for failures := range uint32(6) {
					l := s.rogue.answer(listener)
					linkedAt := time.Now()
					if full := initial << failures / 2; failures > 0 && (linkedAt.Sub(failedAt) < full*3/4 || linkedAt.Sub(failedAt) > full+time.Second/10) {
						s.T.Fatalf("after %d failures the victim waited %v, not about %v", failures, linkedAt.Sub(failedAt), full)
					}
					s.Eventually("the hello counts", func() bool { return s.ofRogue().GetState() == "connected" })
					same(s, "the breaker after a hello", s.ofRogue().GetBreaker(), "closed")

					c.then(l)
					l.closedWith(codeFailed)
					if failedAt = time.Now(); failedAt.Sub(linkedAt) < timeout || failedAt.Sub(linkedAt) > timeout*3/2 {
						s.T.Fatalf("the victim gave up after %v, and retry.timeout is %v", failedAt.Sub(linkedAt), timeout)
					}
					status := s.ofRogue()
					same(s, "failures", status.GetFailures(), failures+1)
					same(s, "the breaker is open", status.GetBreaker() == "open", failures+1 >= 2)
					s.mentions(status.GetLastError(), "4s (retry.timeout)", "though the link is alive", "rogue.example")
					same(s, "queued", status.GetQueued(), 3)
				}
			})
		})
	}
}
