package peers

import (
	"github.com/fedrelay/fedrelay/internal/refusal"
	"github.com/fedrelay/fedrelay/queue"
	"github.com/fedrelay/fedrelay/relay/apiv1"
)

// Send queues all of a submission for the peer, durably, or none of it. A zero
// TTL means the peer's queue.ttl. It returns the indexes of the duplicates.
func (p *Peer) Send(s queue.Submission) (duplicates []uint32, err error) {
	limits := p.Config().Queue
	if s.TTL == 0 {
		s.TTL = limits.TTL
	}
	if duplicates, err = p.store.Append(s, limits); err != nil {
		return nil, err
	}
	p.counts.accepted.Add(uint64(len(s.Messages) - len(duplicates)))
	p.counts.duplicates.Add(uint64(len(duplicates)))
	if shipper := p.shipper.Load(); shipper != nil && len(duplicates) < len(s.Messages) {
		shipper.grew(s.Mailbox)
	}
	return duplicates, nil
}

// Trace says what became of a message that was sent to the peer.
func (p *Peer) Trace(tenant, mailbox, id string) (apiv1.OutboxState, refusal.Reason, error) {
	fate, err := p.store.Trace(tenant, mailbox, id)
	switch {
	case err != nil:
		return apiv1.OutboxState_OUTBOX_STATE_UNSPECIFIED, "", err
	case fate.Dead != "":
		return apiv1.OutboxState_OUTBOX_STATE_FAILED_PERMANENT, fate.Dead, nil
	case fate.Queued == 0:
		return apiv1.OutboxState_OUTBOX_STATE_DELIVERED, "", nil
	}
	if shipper := p.shipper.Load(); shipper != nil {
		switch inFlight, busy := shipper.trace(mailbox, fate.Queued); {
		case busy != "":
			return apiv1.OutboxState_OUTBOX_STATE_FAILED_RETRYABLE, busy, nil
		case inFlight:
			return apiv1.OutboxState_OUTBOX_STATE_IN_FLIGHT, "", nil
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.links) == 0 && p.breaker.Failures > 0 {
		return apiv1.OutboxState_OUTBOX_STATE_FAILED_RETRYABLE, refusal.Unavailable, nil
	}
	return apiv1.OutboxState_OUTBOX_STATE_PENDING, "", nil
}

// Inbox is the messages that the peer has sent here.
func (p *Peer) Inbox() queue.Inbox { return p.store }
