package hostile

import (
	"crypto/rand"
	"fmt"
	"testing"
	"time"

	"github.com/fedrelay/fedrelay/relay/apiv1"
)

const codeRenewed = 4

func TestPeerThatIgnoresTheRateLimitIsToldBusy(t *testing.T) {
	play(t, "[inbound]\nmessages_per_second = 3", func(s *stage) {
		l := s.rogue.link()
		same(s, "the limit in the hello", l.theirs.GetLimit().GetMessagesPerSecond(), 3)
		out := l.open(messagesStream)
		v := l.deliver(out, batchOf(1, nil, "a", "b", "c", "d", "e")).GetVerdicts()[0]
		same(s, "verdict", fmt.Sprintln(v.GetOutcome(), v.GetReason(), v.GetTaken()), "OUTCOME_BUSY RATE_LIMITED 3\n")
		start, next := time.Now(), uint64(4)
		for time.Since(start) < 2*time.Second {
			next += uint64(l.deliver(out, batchOf(next, nil, fmt.Sprint(next))).GetVerdicts()[0].GetTaken())
		}
		same(s, "taken in two seconds more", s.ofRogue().GetInbox()-3, 7)
	})
}

func TestPeerThatIgnoresAPauseGetsNothingIn(t *testing.T) {
	play(t, "", func(s *stage) {
		_, err := s.victim.PausePeer(s.T.Context(), &apiv1.PausePeerRequest{OperationId: rand.Text(), Domain: s.rogue.domain})
		s.must(err)
		l := s.rogue.link()
		same(s, "the pause in the hello", l.theirs.GetPaused(), true)
		s.must(l.open(messagesStream).Write(batchOf(1, nil, "a")))
		time.Sleep(5 * time.Second)
		same(s, "taken", s.ofRogue().GetInbox(), 0)
		_, err = s.victim.ResumePeer(s.T.Context(), &apiv1.ResumePeerRequest{OperationId: rand.Text(), Domain: s.rogue.domain})
		s.must(err)
		l.closedWith(codeRenewed)
	})
}

func TestPeerThatAsksForNewLinksInALoopIsBackedOffFrom(t *testing.T) {
	play(t, "", func(s *stage) {
		listener, err := s.rogue.transport.Listen(s.rogue.tls, s.rogue.quic)
		s.must(err)
		s.victim.SetCard(s.rogue.card("rogue.example:7443"), "")
		for links := 0; s.ofRogue().GetFailures() == 0; links++ {
			same(s, "the links so far are few", links < 60, true)
			l := s.rogue.answer(listener)
			l.accept(messagesStream)
			s.must(l.conn.CloseWithError(codeRenewed, ""))
		}
	})
}

func TestPeerCheckOfAnotherProtocolFailsAtTheHandshake(t *testing.T) {
	play(t, "", func(s *stage) {
		s.rogue.tls.NextProtos = []string{"h3"}
		_, err := s.rogue.transport.Listen(s.rogue.tls, s.rogue.quic)
		s.must(err)
		s.victim.SetCard(s.rogue.card("rogue.example:7443"), "")
		res, err := s.victim.CheckPeer(s.T.Context(), &apiv1.CheckPeerRequest{Domain: s.rogue.domain})
		s.must(err)
		last := res.GetSteps()[len(res.GetSteps())-1]
		same(s, "the last step", fmt.Sprintln(last.GetStep(), last.GetOk()), "handshake false\n")
		s.mentions(last.GetFix(), "that of a fedrelay")
	})
}
