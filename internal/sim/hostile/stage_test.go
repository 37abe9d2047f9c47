package hostile

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"runtime/metrics"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/fedrelay/fedrelay/internal/sim"
	"github.com/fedrelay/fedrelay/relay/apiv1"
	"github.com/fedrelay/fedrelay/relay/client"
)

const (
	mib = 1 << 20

	// honestLatency is the longest that an honest message may take.
	honestLatency = 100 * time.Millisecond
	// memoryBound is how far the heap may grow. It holds the relays' disks and
	// the rogue's end of each connection too.
	memoryBound = 96 * mib
)

// stage is a relay under test, with an honest peer and a rogue one.
type stage struct {
	*sim.World
	victim, honest *sim.Relay
	rogue          *rogue
	heapAtStart    uint64
}

// play runs a test while the honest peer and the victim exchange messages.
// The tuning goes in the victim's file for the rogue.
func play(t *testing.T, tuning string, test func(*stage)) {
	t.Helper()
	sim.Run(t, func(w *sim.World) {
		relays := w.Federation("", "victim.example", "honest.example")
		s := &stage{World: w, victim: relays[0], honest: relays[1]}
		s.rogue = newRogue(w, "rogue.example", s.victim)
		defer s.rogue.leave()
		s.victim.SetCard(s.rogue.card(), tuning)
		w.Start()
		s.must(s.converse("first", time.Minute))
		dials := func() uint64 { return s.victim.Peer(s.honest).GetAttempts() + s.honest.Peer(s.victim).GetAttempts() }
		dialsAtStart := dials()
		s.heapAtStart = settledHeap()

		stop := s.keepConversing()
		defer stop()
		test(s)
		stop()

		s.must(s.converse("last", honestLatency))
		same(s, "dials between the honest two", dials(), dialsAtStart)
		same(s, "incidents at the honest peer", len(s.honest.Status().GetIncidents()), 0)
		s.must(s.weigh())
	})
}

// keepConversing also watches the heap. The pauses grow, so that a test of many
// simulated minutes stays quick.
func (s *stage) keepConversing() (stop func()) {
	var running sync.WaitGroup
	ctx, cancel := context.WithCancel(context.Background())
	running.Go(func() {
		for i, start := 0, time.Now(); ctx.Err() == nil; i++ {
			if err := errors.Join(s.converse(fmt.Sprint(i), honestLatency), s.weigh()); err != nil {
				s.T.Error(err)
				return
			}
			select {
			case <-ctx.Done():
			case <-time.After(time.Since(start) / 8):
			}
		}
	})
	return func() {
		cancel()
		running.Wait()
	}
}

// converse carries one message each way between the honest two.
func (s *stage) converse(id string, limit time.Duration) error {
	if err := carry(s.honest.Client, s.victim.Client, s.victim.Domain, id, limit); err != nil {
		return err
	}
	return carry(s.victim.Client, s.honest.Client, s.honest.Domain, id, limit)
}

func carry(from, to *client.Client, domain, id string, limit time.Duration) error {
	ctx, start := context.Background(), time.Now()
	if _, err := from.Send(ctx, &apiv1.SendRequest{To: []string{domain}, Mailbox: "honest", Messages: []*apiv1.Message{{Id: id}}}); err != nil {
		return err
	}
	res, err := to.Fetch(ctx, &apiv1.FetchRequest{Mailbox: "honest", Wait: durationpb.New(limit)})
	if got := res.GetDeliveries(); err != nil || len(got) != 1 || got[0].GetMessage().GetId() != id || time.Since(start) > limit {
		return fmt.Errorf("the honest message %s did not reach %s within %v: got %v, %w", id, domain, limit, got, err)
	}
	_, err = to.Ack(ctx, &apiv1.AckRequest{Receipts: []string{res.GetDeliveries()[0].GetReceipt()}})
	return err
}

// weigh holds the heap against its bound. The quick reading includes garbage,
// so only a collection with everything at rest can fail it.
func (s *stage) weigh() error {
	bound := s.heapAtStart + memoryBound
	if metric("/memory/classes/heap/objects:bytes") <= bound {
		return nil
	}
	synctest.Wait()
	if live := settledHeap(); live > bound {
		return fmt.Errorf("the heap grew by %d MiB, and the bound is %d", (live-s.heapAtStart)/mib, memoryBound/mib)
	}
	return nil
}

// settledHeap collects twice, which empties the pools as well.
func settledHeap() uint64 {
	runtime.GC()
	runtime.GC()
	return metric("/gc/heap/live:bytes")
}

func metric(name string) uint64 {
	sample := []metrics.Sample{{Name: name}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}

// ofRogue returns what the victim says of the rogue.
func (s *stage) ofRogue() *apiv1.PeerStatus {
	peers := s.victim.Status().GetPeers()
	return peers[slices.IndexFunc(peers, func(p *apiv1.PeerStatus) bool { return p.GetDomain() == s.rogue.domain })]
}

// queue has the victim send messages to the rogue, as one run if they are small.
func (s *stage) queue(payloadBytes int, ids ...string) {
	s.T.Helper()
	req := &apiv1.SendRequest{To: []string{s.rogue.domain}, Mailbox: "box"}
	for _, id := range ids {
		req.Messages = append(req.Messages, &apiv1.Message{Id: id, Payload: noise(payloadBytes)})
	}
	_, err := s.victim.Send(context.Background(), req)
	s.must(err)
}

// fetch returns what the rogue has put in the victim's mailbox.
func (s *stage) fetch() []*apiv1.Delivery {
	s.T.Helper()
	res, err := s.victim.Fetch(context.Background(), &apiv1.FetchRequest{Mailbox: "box"})
	s.must(err)
	return res.GetDeliveries()
}

func (s *stage) must(err error) {
	s.T.Helper()
	if err != nil {
		s.T.Fatal(err)
	}
}

func same[T comparable](s *stage, what string, got, want T) {
	s.T.Helper()
	if got != want {
		s.T.Fatalf("%s: got %v, want %v\n%v", what, got, want, s.victim.Status())
	}
}

func (s *stage) mentions(text string, parts ...string) {
	s.T.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			s.T.Fatalf("%q does not mention %q", text, part)
		}
	}
}
