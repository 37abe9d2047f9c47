package demo

import (
	"context"
	"errors"
	"fmt"

	"github.com/fedrelay/fedrelay/relay/apiv1"
)

func (d *demo) steps() []step {
	return []step{
		{"Three domains exchange cards, and start their relays.", d.meet},
		{"a.example sends messages to the other two, and shares a record.", d.share},
		{"c.example goes down. Its queue waits, and b.example's flows.", d.outage},
		{"a.example deletes the record. c.example, cut off, edits it.", d.diverge},
		{"c.example comes back. It gets its backlog, and the deletion wins.", d.heal},
		{"b.example loses its disks, and is restored from a backup older than the deletion.", d.restore},
	}
}

func (d *demo) meet(ctx context.Context) error {
	for _, m := range d.members() {
		if err := m.init(); err != nil {
			return err
		}
	}
	for _, m := range d.members() {
		if err := m.join(d.members()); err != nil {
			return err
		}
		if err := m.start(); err != nil {
			return err
		}
		d.sayf("%s listens on %s (QUIC), with its API on %s", m.domain, m.relay.LinkAddr(), m.relay.APIAddr())
	}
	return errors.Join(d.showLink(ctx, d.b, idle), d.showLink(ctx, d.c, idle))
}

func (d *demo) share(ctx context.Context) error {
	if err := d.send(ctx); err != nil {
		return err
	}
	if err := errors.Join(d.receive(ctx, d.b), d.receive(ctx, d.c)); err != nil {
		return err
	}
	// A message whose acknowledgement is still under way would be queued during the outage.
	if _, err := d.awaitLink(ctx, d.c, idle); err != nil {
		return err
	}
	if err := d.put(ctx, d.a, "Ada Lovelace"); err != nil {
		return err
	}
	if err := errors.Join(d.showValue(ctx, d.b, "Ada Lovelace"), d.showValue(ctx, d.c, "Ada Lovelace")); err != nil {
		return err
	}
	return d.backUp(ctx, d.b)
}

func (d *demo) outage(ctx context.Context) error {
	if err := d.c.stop(); err != nil {
		return err
	}
	if err := d.send(ctx); err != nil {
		return err
	}
	tripped := func(p *apiv1.PeerStatus) bool { return p.GetBreaker() == "open" && p.GetQueued() == batch }
	return errors.Join(d.receive(ctx, d.b), d.showLink(ctx, d.b, idle), d.showLink(ctx, d.c, tripped))
}

func (d *demo) diverge(ctx context.Context) error {
	if err := d.write(ctx, d.a, "deletes", &apiv1.Mutation{Action: &apiv1.Mutation_Delete{Delete: true}}); err != nil {
		return err
	}
	if err := d.showDeleted(ctx, d.b); err != nil {
		return err
	}
	// Two edits, so that the value is both later than the deletion and of a higher version.
	return d.c.offline(func() error {
		return errors.Join(d.put(ctx, d.c, "Ada King"), d.put(ctx, d.c, "Countess of Lovelace"), d.showValue(ctx, d.c, "Countess of Lovelace"))
	})
}

func (d *demo) heal(ctx context.Context) error {
	if err := d.c.start(); err != nil {
		return err
	}
	if err := errors.Join(d.receive(ctx, d.c), d.showLink(ctx, d.c, idle)); err != nil {
		return err
	}
	return d.showGoneEverywhere(ctx)
}

// showGoneEverywhere first proves the replicas equal, so that no edit is still on its way.
func (d *demo) showGoneEverywhere(ctx context.Context) error {
	var equal []string
	err := until(ctx, func() error {
		res, err := d.c.relay.Client().VerifyCollection(ctx, &apiv1.VerifyCollectionRequest{Collection: collection})
		if equal = res.GetEqual(); err == nil && len(equal) < len(d.members())-1 {
			err = fmt.Errorf("the replicas do not agree: %v", res)
		}
		return err
	})
	if err != nil {
		return err
	}
	d.sayf("%s compares digests: equal to %s and %s", d.c.domain, equal[0], equal[1])
	return errors.Join(d.showDeleted(ctx, d.a), d.showDeleted(ctx, d.b), d.showDeleted(ctx, d.c))
}
