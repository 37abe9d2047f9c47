package demo

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/fedrelay/fedrelay/relay/apiv1"
)

const (
	mailbox = "inbox"
	batch   = 1000
)

func payload(n int) string { return "message " + strconv.Itoa(n) }

// send sends the next batch from a to both of the others.
func (d *demo) send(ctx context.Context) error {
	req := &apiv1.SendRequest{To: []string{d.b.domain, d.c.domain}, Mailbox: mailbox}
	for range batch {
		d.sent++
		req.Messages = append(req.Messages, &apiv1.Message{Id: strconv.Itoa(d.sent), Payload: []byte(payload(d.sent))})
	}
	res, err := d.a.relay.Client().Send(ctx, req)
	if err != nil {
		return err
	}
	if res.GetAccepted() != 2*batch {
		return fmt.Errorf("%s accepted %d messages, not %d", d.a.domain, res.GetAccepted(), 2*batch)
	}
	d.sayf("%s has %d messages on its disk, half for each peer", d.a.domain, res.GetAccepted())
	return nil
}

// receive fetches all that m is owed, and checks that it comes once and in order.
func (d *demo) receive(ctx context.Context, m *member) error {
	first := m.fetched + 1
	req := &apiv1.FetchRequest{Mailbox: mailbox, MaxMessages: batch}
	for {
		req.Wait = nil
		if m.fetched < d.sent {
			req.Wait = durationpb.New(time.Second)
		}
		res, err := m.relay.Client().Fetch(ctx, req)
		if err != nil {
			return fmt.Errorf("%s has fetched %d of %d messages: %w", m.domain, m.fetched, d.sent, err)
		}
		if len(res.GetDeliveries()) == 0 && m.fetched == d.sent {
			d.sayf("%s fetched messages %d to %d, once each and in order", m.domain, first, m.fetched)
			return nil
		}
		req.Ack = nil
		for _, delivery := range res.GetDeliveries() {
			m.fetched++
			if got := string(delivery.GetMessage().GetPayload()); got != payload(m.fetched) || delivery.GetFrom() != d.a.domain {
				return fmt.Errorf("%s fetched %q from %s in place of %q", m.domain, got, delivery.GetFrom(), payload(m.fetched))
			}
			req.Ack = append(req.Ack, delivery.GetReceipt())
		}
	}
}

func idle(p *apiv1.PeerStatus) bool {
	return p.GetState() == "connected" && p.GetBreaker() == "closed" && p.GetQueued() == 0 && p.GetDeadLetters() == 0
}

// awaitLink waits until a's status of its link to peer is as wanted.
func (d *demo) awaitLink(ctx context.Context, peer *member, wanted func(*apiv1.PeerStatus) bool) (link *apiv1.PeerStatus, err error) {
	err = until(ctx, func() error {
		status, err := d.a.relay.Client().Status(ctx, &apiv1.StatusRequest{})
		if err != nil {
			return err
		}
		for _, p := range status.GetPeers() {
			if p.GetDomain() == peer.domain {
				link = p
			}
		}
		if !wanted(link) {
			return fmt.Errorf("the link to %s is not as it should be: %v", peer.domain, link)
		}
		return nil
	})
	return link, err
}

func (d *demo) showLink(ctx context.Context, peer *member, wanted func(*apiv1.PeerStatus) bool) error {
	link, err := d.awaitLink(ctx, peer, wanted)
	if err == nil {
		d.sayf("%s -> %s: %s, breaker %s, %d failures, %d queued",
			d.a.domain, link.GetDomain(), link.GetState(), link.GetBreaker(), link.GetFailures(), link.GetQueued())
	}
	return err
}
