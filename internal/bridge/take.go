package bridge

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/fedrelay/fedrelay/internal/mail"
	"github.com/fedrelay/fedrelay/internal/refusal"
	"github.com/fedrelay/fedrelay/internal/replica"
	"github.com/fedrelay/fedrelay/relay/apiv1"
)

// A share is one lane's part of a batch.
type share struct {
	Lane
	most int
	rows []row

	// outcomes are the relay's answers for the leading rows.
	outcomes []error
}

// take hands a share's rows to the relay, and returns once what that took is synced.
func (b *Bridge) take(ctx context.Context, s *share) {
	ctx, err := b.as(ctx, s.Tenant)
	if err == nil {
		if domain, ok := strings.CutPrefix(s.Destination, toPeer); ok {
			s.outcomes, err = b.send(ctx, domain, s.rows)
		} else {
			s.outcomes, err = b.write(ctx, strings.TrimPrefix(s.Destination, toCollection), s.rows)
		}
	}
	if err != nil {
		s.outcomes = slices.Repeat([]error{err}, len(s.rows))
	}
}

func (b *Bridge) send(ctx context.Context, domain string, rows []row) ([]error, error) {
	steps := make([]mail.Step, len(rows))
	for i, r := range rows {
		steps[i] = mail.Step{Mailbox: r.mailbox, ID: r.id, Payload: r.payload, TTL: time.Duration(r.ttlMicros) * time.Microsecond, Doubt: r.doubt}
		if r.headers == nil || json.Unmarshal(r.headers, &steps[i].Headers) == nil {
			continue
		}
		// It did not come through fedrelay.send. Once it is first, it fails by itself.
		if steps = steps[:i]; i == 0 {
			return []error{refusal.Errorf(refusal.Invalid, "headers must be a JSON object of strings")}, nil
		}
		break
	}
	return b.Messages.SendInOrder(ctx, domain, steps)
}

func (b *Bridge) write(ctx context.Context, collection string, rows []row) ([]error, error) {
	steps := make([]replica.Step, len(rows))
	for i, r := range rows {
		m := &apiv1.Mutation{Key: r.key, Version: uint64(r.version), Generation: uint64(r.generation), Action: &apiv1.Mutation_Put{Put: r.payload}}
		if r.payload == nil {
			m.Action = &apiv1.Mutation_Delete{Delete: true}
		}
		steps[i] = replica.Step{OperationID: r.id, Mutation: m, Doubt: r.doubt}
	}
	return b.Records.WriteInOrder(ctx, collection, steps)
}

// settle adds the rows that were taken, or refused for good. It returns why the
// first of the others has to wait, if one does.
func (s *share) settle(into *settlement) (waits error) {
	for i, err := range s.outcomes {
		if refused, ok := errors.AsType[*refusal.Error](err); err == nil || ok && !refused.Reason.Retryable() {
			into.add(&s.rows[i], refused)
		} else if waits == nil {
			waits = err
		}
	}
	return waits
}

// unsure reports whether a store that failed in this way may have taken rows all the same.
func unsure(err error) bool {
	reason := refusal.ReasonOf(err)
	return err != nil && (reason == "" || reason == refusal.Unavailable)
}
