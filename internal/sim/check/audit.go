package check

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/fedrelay/fedrelay/relay/apiv1"
	"github.com/fedrelay/fedrelay/relay/client"
)

// Audit ends a history: it asks each relay, by domain, for the fate of every
// message that no consumer has seen, for all of its records, and for its status.
// The federation must have settled. It fails if a relay does not answer.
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
	for name, c := range h.settings.Collections {
		// Verifying mends what differs, so every member is read before any verifies.
		for _, member := range slices.Concat(c.Writers, c.Readers) {
			answered(h.readReplica(ctx, member, relays[member], name, calls))
		}
		for _, member := range c.members() {
			_, err := Call(ctx, h, member, relays[member].VerifyCollection, &apiv1.VerifyCollectionRequest{Collection: name})
			answered(err)
		}
	}
	for _, domain := range slices.Sorted(maps.Keys(relays)) {
		_, err := Call(ctx, h, domain, relays[domain].Status, &apiv1.StatusRequest{})
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// auditPage is small, so that paging is put to the test.
const auditPage = 7

// readReplica reads a collection in every way there is.
func (h *History) readReplica(ctx context.Context, domain string, relay *client.Client, name string, calls []*call) error {
	cursor, keys := "", map[string]bool{}
	for _, c := range calls {
		switch req := c.req.(type) {
		case *apiv1.ChangesRequest:
			if c.relay == domain && req.GetCollection() == name {
				cursor = req.GetCursor()
			}
		case *apiv1.WriteRequest:
			for _, m := range req.GetMutations() {
				keys[m.GetKey()] = keys[m.GetKey()] || req.GetCollection() == name
			}
		}
	}
	// The consumer of Changes catches up, and a new one starts.
	for _, cursor := range slices.Compact([]string{cursor, ""}) {
		for more := true; more; {
			page, err := Call(ctx, h, domain, relay.Changes, &apiv1.ChangesRequest{Collection: name, Cursor: cursor, MaxChanges: auditPage})
			if err != nil && client.Reason(err) != "CURSOR_LOST" {
				return err
			}
			cursor, more = page.GetCursor(), len(page.GetChanges()) > 0
		}
	}
	for token, more := "", true; more; more = token != "" {
		page, err := Call(ctx, h, domain, relay.List, &apiv1.ListRequest{Collection: name, PageToken: token, PageSize: auditPage})
		if err != nil {
			return err
		}
		token = page.GetNextPageToken()
	}
	for key, written := range keys {
		if !written {
			continue
		}
		if _, err := Call(ctx, h, domain, relay.Get, &apiv1.GetRequest{Collection: name, Key: key}); err != nil && client.Reason(err) == "" {
			return err
		}
	}
	return nil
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
