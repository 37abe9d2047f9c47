package check

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/fedrelay/fedrelay/relay/apiv1"
	"github.com/fedrelay/fedrelay/relay/client"
)

// Audit ends a history: it asks each relay, by domain, for its status and for
// the fate of every message that no consumer has seen. The federation must have
// settled. It fails if a relay does not answer.
func (h *History) Audit(ctx context.Context, relays map[string]*client.Client) error {
	at := h.Note("", "AUDIT")
	h.mu.Lock()
	h.audited = at
	calls := slices.Clone(h.calls)
	h.mu.Unlock()

	var errs []error
	answered := func(err error) {
		if client.Reason(err) == "" {
			errs = append(errs, err)
		}
	}
	for _, name := range inDoubt(calls) {
		_, err := Call(ctx, h, name.from, relays[name.from].Trace, &apiv1.TraceRequest{To: name.to, Mailbox: name.mailbox, Id: name.id})
		answered(err)
	}
	for _, domain := range slices.Sorted(maps.Keys(relays)) {
		_, err := Call(ctx, h, domain, relays[domain].Status, &apiv1.StatusRequest{})
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// inDoubt names the messages that were never offered, or whose Send had no answer.
func inDoubt(calls []*call) (names []messageName) {
	offered, listed := map[messageName]bool{}, map[messageName]bool{}
	for _, c := range calls {
		res, _ := c.res.(*apiv1.FetchResponse)
		for _, d := range res.GetDeliveries() {
			offered[messageName{lane{d.GetFrom(), c.relay, d.GetMailbox()}, d.GetMessage().GetId()}] = true
		}
	}
	for _, c := range calls {
		req, _ := c.req.(*apiv1.SendRequest)
		for _, to := range req.GetTo() {
			for _, m := range req.GetMessages() {
				name := messageName{lane{c.relay, to, req.GetMailbox()}, m.GetId()}
				if !listed[name] && (!offered[name] || c.unanswered()) {
					listed[name], names = true, append(names, name)
				}
			}
		}
	}
	return names
}
