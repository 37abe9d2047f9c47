package sim

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/fedrelay/fedrelay/relay/apiv1"
	"github.com/fedrelay/fedrelay/relay/client"
)

// What the tests of messages have in common.

// pair starts two relays. Each tuning goes in that relay's file for the other.
func pair(w *World, atA, atB string) (a, b *Relay) {
	w.T.Helper()
	a, b = w.NewRelay("a.example"), w.NewRelay("b.example")
	a.SetPeer(b, atA)
	b.SetPeer(a, atB)
	w.Start()
	a.awaitState(b, "connected")
	b.awaitState(a, "connected")
	return a, b
}

// numbered returns the ids prefix0 to prefix(n-1).
func numbered(prefix string, n int) []string {
	ids := make([]string, n)
	for i := range ids {
		ids[i] = fmt.Sprint(prefix, i)
	}
	return ids
}

// letters is a request whose payloads follow from their ids.
func letters(to *Relay, mailbox string, ids ...string) *apiv1.SendRequest {
	req := &apiv1.SendRequest{To: []string{to.Domain}, Mailbox: mailbox}
	for _, id := range ids {
		req.Messages = append(req.Messages, &apiv1.Message{Id: id, Payload: []byte("payload of " + id)})
	}
	return req
}

func (r *Relay) post(req *apiv1.SendRequest) *apiv1.SendResponse {
	r.world.T.Helper()
	res, err := r.Send(context.Background(), req)
	r.world.must(err)
	return res
}

func (r *Relay) send(to *Relay, mailbox string, ids ...string) {
	r.world.T.Helper()
	if res := r.post(letters(to, mailbox, ids...)); int(res.GetAccepted()) != len(ids) {
		r.world.T.Fatalf("sent %d new messages, and the answer is %v", len(ids), res)
	}
}

func (r *Relay) lease(req *apiv1.FetchRequest) []*apiv1.Delivery {
	r.world.T.Helper()
	res, err := r.Fetch(context.Background(), req)
	r.world.must(err)
	return res.GetDeliveries()
}

func (r *Relay) ack(deliveries []*apiv1.Delivery) {
	r.world.T.Helper()
	_, err := r.Ack(context.Background(), &apiv1.AckRequest{Receipts: receiptsOf(deliveries)})
	r.world.must(err)
}

// expect takes exactly these messages out of a mailbox, in this order.
func (r *Relay) expect(mailbox string, ids ...string) {
	r.world.T.Helper()
	var got []string
	for start := time.Now(); len(got) < len(ids) && time.Since(start) < 10*time.Minute; {
		deliveries := r.lease(&apiv1.FetchRequest{Mailbox: mailbox, MaxMessages: 1000, Wait: durationpb.New(time.Minute)})
		got = append(got, idsOf(deliveries)...)
		r.ack(deliveries)
	}
	got = append(got, idsOf(r.lease(&apiv1.FetchRequest{Mailbox: mailbox, Wait: durationpb.New(2 * time.Second)}))...)
	if !slices.Equal(got, ids) {
		r.world.T.Fatalf("%s got %d messages in %s, and wants %d:\n got %.400v\nwant %.400v\n%s",
			r.Domain, len(got), mailbox, len(ids), fmt.Sprint(got), fmt.Sprint(ids), r.world.describe())
	}
}

func (r *Relay) awaitState(of *Relay, state string) {
	r.world.T.Helper()
	r.world.Eventually(r.Domain+" shows "+of.Domain+" as "+state, func() bool { return r.Peer(of).GetState() == state })
}

func (r *Relay) awaitDrained(to *Relay) {
	r.world.T.Helper()
	r.world.Eventually(r.Domain+" has nothing queued for "+to.Domain, func() bool { return r.Peer(to).GetQueued() == 0 })
}

// fate returns a message's state without its prefix, with any reason after it;
// or the reason why Trace failed.
func (r *Relay) fate(to *Relay, mailbox, id string) string {
	res, err := r.Trace(context.Background(), &apiv1.TraceRequest{To: to.Domain, Mailbox: mailbox, Id: id})
	if err != nil {
		return client.Reason(err)
	}
	return strings.TrimSpace(strings.TrimPrefix(res.GetState().String(), "OUTBOX_STATE_") + " " + res.GetReason())
}

func (r *Relay) awaitFate(to *Relay, mailbox, id, want string) {
	r.world.T.Helper()
	r.world.Eventually(id+" is "+want, func() bool { return r.fate(to, mailbox, id) == want })
}

func idsOf(deliveries []*apiv1.Delivery) (ids []string) {
	for _, d := range deliveries {
		ids = append(ids, d.GetMessage().GetId())
	}
	return ids
}

func receiptsOf(deliveries []*apiv1.Delivery) (receipts []string) {
	for _, d := range deliveries {
		receipts = append(receipts, d.GetReceipt())
	}
	return receipts
}

func same[T comparable](w *World, what string, got, want T) {
	w.T.Helper()
	if got != want {
		w.T.Fatalf("%s: got %v, want %v\n%s", what, got, want, w.describe())
	}
}

// mentions fails unless one of the texts has all of the parts.
func mentions(w *World, texts []string, parts ...string) {
	w.T.Helper()
	if !slices.ContainsFunc(texts, func(text string) bool {
		return !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(text, part) })
	}) {
		w.T.Fatalf("none of %q mentions all of %q\n%s", texts, parts, w.describe())
	}
}
