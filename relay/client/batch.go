package client

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/fedrelay/fedrelay/relay/apiv1"
)

// batch is the messages of one Fetch, as the relay has yet to hear of them. One
// goroutine makes all of its calls, so that no renewal can overtake a result.
type batch struct {
	*consumer
	unsettled []*apiv1.Delivery // in the order in which they are handled
	// held is the handler's context, which lose ends.
	held context.Context
	lose context.CancelCauseFunc
}

// keep settles each message as its result comes, and renews the leases of the
// others. When results closes it gives those back. It fails only if ctx ends.
func (b *batch) keep(ctx context.Context, results <-chan error) error {
	// The relay's lease began a little before its answer arrived.
	term := b.lease * 9 / 10
	expiry := time.AfterFunc(term, func() { b.lose(ErrLeaseLost) })
	defer expiry.Stop()
	renewal := time.NewTicker(b.lease / 3)
	defer renewal.Stop()

	for {
		select {
		case <-renewal.C:
			// A Nack with a delay is a new lease.
			if !b.lost() && b.tell(ctx, b.unsettled, verdict{delay: b.lease}) == nil {
				expiry.Reset(term)
			}
		case result, more := <-results:
			if !more {
				if b.lost() {
					b.log.WarnContext(ctx, "fedrelay: a lease ran out, and its messages will be offered again", "messages", len(b.unsettled))
				} else {
					_ = b.tell(ctx, b.unsettled, verdict{}) // Otherwise their leases end by themselves.
				}
				return nil
			}
			// The results that came during the last call share the next.
			ready := []error{result}
			for range len(results) {
				ready = append(ready, <-results)
			}
			if err := b.settle(ctx, ready); err != nil {
				return fmt.Errorf("messages that were handled will be offered again, as the relay could not be told: %w", err)
			}
		}
	}
}

// lost reports whether the messages may be another consumer's by now.
func (b *batch) lost() bool { return errors.Is(context.Cause(b.held), ErrLeaseLost) }

// verdict is what the relay is to do with a message. The zero verdict offers it
// again at once.
type verdict struct {
	ack, reject bool
	delay       time.Duration
}

func (b *batch) settle(ctx context.Context, results []error) error {
	groups := map[verdict][]*apiv1.Delivery{}
	for i, result := range results {
		d := b.unsettled[i]
		v := verdict{ack: result == nil, reject: errors.Is(result, ErrReject)}
		if !v.ack && !v.reject {
			v.delay = backoff(firstRedelivery, longestRedelivery, int(d.GetAttempt()))
		}
		groups[v] = append(groups[v], d)
	}
	b.unsettled = b.unsettled[len(results):]
	for v, deliveries := range groups {
		if err := b.tell(ctx, deliveries, v); err != nil && ctx.Err() != nil {
			return err
		}
	}
	return nil
}

// tell makes a call for each sender, and waits only for a relay that is away: a
// peer that has been removed or quarantined must not hold up the others' messages.
func (b *batch) tell(ctx context.Context, deliveries []*apiv1.Delivery, v verdict) (failed error) {
	bySender := map[string][]string{}
	for _, d := range deliveries {
		bySender[d.GetFrom()] = append(bySender[d.GetFrom()], d.GetReceipt())
	}
	away := func(err error) bool { return passes(err) && (Reason(err) == "" || Reason(err) == "UNAVAILABLE") }
	for from, receipts := range bySender {
		err := b.persist(ctx, answerTimeout, away, func(ctx context.Context) (err error) {
			if v.ack {
				_, err = b.relay.Ack(ctx, &apiv1.AckRequest{Receipts: receipts})
			} else {
				_, err = b.relay.Nack(ctx, &apiv1.NackRequest{Receipts: receipts, Reject: v.reject, Delay: durationpb.New(v.delay)})
			}
			return err
		})
		if err != nil && ctx.Err() == nil {
			b.log.WarnContext(ctx, "fedrelay: the relay refused receipts", "from", from, "messages", len(receipts), "error", err)
		}
		failed = errors.Join(failed, err)
	}
	return failed
}
