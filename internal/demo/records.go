package demo

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"

	"github.com/fedrelay/fedrelay/internal/refusal"
	"github.com/fedrelay/fedrelay/relay/apiv1"
	"github.com/fedrelay/fedrelay/relay/client"
)

const (
	collection = "profiles"
	key        = "ada"
)

func (d *demo) put(ctx context.Context, m *member, value string) error {
	return d.write(ctx, m, "writes", &apiv1.Mutation{Action: &apiv1.Mutation_Put{Put: []byte(value)}})
}

func (d *demo) write(ctx context.Context, m *member, verb string, mutation *apiv1.Mutation) error {
	mutation.Key = key
	res, err := m.relay.Client().Write(ctx, &apiv1.WriteRequest{
		Collection: collection, Mutations: []*apiv1.Mutation{mutation}, OperationId: rand.Text(),
	})
	if err == nil {
		d.sayf("%s %s %s/%s: version %d", m.domain, verb, collection, key, res.GetRecords()[0].GetVersion())
	}
	return err
}

func (m *member) get(ctx context.Context) (*apiv1.Record, error) {
	res, err := m.relay.Client().Get(ctx, &apiv1.GetRequest{Collection: collection, Key: key})
	return res.GetRecord(), err
}

// showValue waits until m holds the value.
func (d *demo) showValue(ctx context.Context, m *member, want string) error {
	return until(ctx, func() error {
		record, err := m.get(ctx)
		if string(record.GetValue()) != want {
			return errors.Join(fmt.Errorf("%s holds %q, not %q", m.domain, record.GetValue(), want), err)
		}
		d.sayf("%s reads %s/%s: %q, version %d", m.domain, collection, key, record.GetValue(), record.GetVersion())
		return nil
	})
}

// showDeleted waits until m knows of the deletion.
func (d *demo) showDeleted(ctx context.Context, m *member) error {
	return until(ctx, func() error {
		record, err := m.get(ctx)
		if client.Reason(err) != string(refusal.Deleted) {
			return errors.Join(fmt.Errorf("%s does not show the record as deleted, and holds %q", m.domain, record.GetValue()), err)
		}
		d.sayf("%s reads %s/%s: %s", m.domain, collection, key, client.Reason(err))
		return nil
	})
}
