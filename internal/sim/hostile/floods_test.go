package hostile

import (
	"bytes"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/fedrelay/fedrelay/internal/wire"
)

// A few hundred bytes on the wire make a batch of 8 MiB.
func TestCompressedFloodStopsAtTheQuota(t *testing.T) {
	play(t, "[inbound]\nmax_bytes = '4MiB'", func(s *stage) {
		const batches = 14 // more than the heap may grow by
		l := s.rogue.link()
		out, zeros := l.open(messagesStream), make([]byte, mib)
		for i := range uint64(batches) {
			s.must(out.Write(batchOf(1+8*i, zeros, strings.Fields(fmt.Sprintf("a%d b%[1]d c%[1]d d%[1]d e%[1]d f%[1]d g%[1]d h%[1]d", i))...)))
		}
		for range batches {
			var ack wire.Ack
			l.read(out, &ack)
			same(s, "the answer", ack.GetVerdicts()[0].GetReason(), "MAILBOX_FULL")
		}
		same(s, "sent under 1 MiB", s.Net.BytesSent(s.rogue.domain, s.victim.Domain) < mib, true)
		same(s, "messages stored", s.ofRogue().GetInbox(), 3)
	})
}

func TestPeerThatNeverReadsItsAcksIsHeldBack(t *testing.T) {
	play(t, "[inbound]\nmailboxes = []", func(s *stage) {
		s.rogue.quic.InitialStreamReceiveWindow, s.rogue.quic.MaxStreamReceiveWindow = 1<<10, 1<<10
		out := s.rogue.link().open(messagesStream)
		for i := range uint64(8) { // The refusals of these fill the way back.
			s.must(out.Write(batchOf(1+1024*i, nil, slices.Repeat([]string{"a"}, 1024)...)))
		}
		time.Sleep(time.Second)

		var frame recording
		s.must(s.rogue.codec.Stream(&frame, 0).Write(batchOf(1<<20, make([]byte, 2*mib), "a", "b", "c", "d")))
		const most = 32 * mib
		s.must(out.raw.SetWriteDeadline(time.Now().Add(10 * time.Second)))
		if n, _ := out.raw.Write(bytes.Repeat(frame.Bytes(), most/frame.Len())); n > most/2 {
			s.T.Errorf("the victim took %d MiB, though it cannot answer", n/mib)
		}
		same(s, "the link", s.ofRogue().GetState(), "connected")
	})
}

type recording struct{ bytes.Buffer }

func (*recording) Close() error { return nil }

// Four bytes announce a frame of 9 MiB, on both kinds of stream of every link allowed.
func TestFramesThatNeverComeHoldNoMemory(t *testing.T) {
	play(t, "", func(s *stage) {
		for node := range uint64(8) {
			s.rogue.hello.Node = node
			l := s.rogue.link()
			for _, stream := range []*stream{l.open(messagesStream), l.open(recordsStream)} {
				_, err := stream.raw.Write(header(wire.MaxFrameBytes))
				s.must(err)
			}
		}
		s.rogue.hello.Node++
		l, _ := s.rogue.tryLink()
		s.mentions(l.closedWith(codeFailed), "8 nodes")
		time.Sleep(time.Second)
	})
}

func TestReconnectingInALoopIsPaced(t *testing.T) {
	play(t, "", func(s *stage) {
		s.queue(0, "a")
		const period = 5 * time.Second
		goroutines, logged, links := runtime.NumGoroutine(), len(s.Log()), 0
		for start := time.Now(); time.Since(start) < period; time.Sleep(10 * time.Millisecond) {
			s.rogue.hello.Boot++
			if l, err := s.rogue.tryLink(); err == nil {
				if links++; links%2 == 0 {
					l.hangUp("again")
				}
			}
		}
		if most := 32 + 10*int(period.Seconds()); links > most || links < most/2 {
			s.T.Errorf("%d links were let in, and about %d should be", links, most)
		}
		time.Sleep(time.Second)
		if left := runtime.NumGoroutine() - goroutines; left > 40 {
			s.T.Errorf("%d more goroutines than before", left)
		}
		if lines := strings.Count(string(s.Log()[logged:]), "\n"); lines > 2*links {
			s.T.Errorf("%d lines logged for %d links", lines, links)
		}
		same(s, "shipped once it settles", fmt.Sprint(idsOf(s.rogue.link().receive(1)...)), "[a]")
	})
}
