package peers

import (
	"sync/atomic"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/fedrelay/fedrelay/relay/apiv1"
)

// counters run from the start of the relay.
type counters struct {
	attempts, accepted, delivered, received, duplicates atomic.Uint64
}

// Status describes the peer, without opening its store.
func (p *Peer) Status() *apiv1.PeerStatus {
	stats, damage := p.store.Stats()
	dials := len(p.Config().Addresses) > 0
	p.mu.Lock()
	retry, linked, probing := p.breaker.Retry, len(p.links) > 0, p.probing
	p.mu.Unlock()

	s := &apiv1.PeerStatus{
		Domain: p.domain, State: "waiting", Breaker: "closed", Failures: uint32(retry.Failures), LastError: retry.LastError,
		Queued: uint64(stats.Queued), QueuedBytes: uint64(stats.QueuedBytes),
		Inbox: uint64(stats.Inbox), InboxBytes: uint64(stats.InboxBytes),
		DeadLetters: uint64(stats.DeadLetters), DeadLetterBytes: uint64(stats.DeadLetterBytes),
		DeadLettersDropped: uint64(stats.DeadLettersDropped), DiskBytes: uint64(stats.DiskBytes),
		Attempts: p.counts.attempts.Load(), Accepted: p.counts.accepted.Load(), Delivered: p.counts.delivered.Load(),
		Received: p.counts.received.Load(), Duplicates: p.counts.duplicates.Load(),
	}
	switch {
	case damage != nil:
		s.State, s.LastError = "quarantined", damage.Error()
	case linked:
		s.State = "connected"
	case dials:
		s.State = "retrying"
	}
	switch {
	case retry.Open && probing:
		s.Breaker = "half-open"
	case retry.Open:
		s.Breaker = "open"
	}
	if dials && !linked && !retry.NextAttempt.IsZero() {
		s.NextAttempt = timestamppb.New(retry.NextAttempt)
	}
	if stats.Queued > 0 {
		s.OldestQueuedAt = timestamppb.New(stats.OldestQueued)
	}
	if shipper := p.shipper.Load(); shipper != nil {
		s.BusyLanes = uint32(shipper.busyLanes())
	}
	return s
}
