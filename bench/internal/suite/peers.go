package suite

import (
	"context"
	"crypto/ed25519"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/fedrelay/fedrelay/bench/internal/load"
	"github.com/fedrelay/fedrelay/config"
	"github.com/fedrelay/fedrelay/internal/lab"
)

// addDeadPeers gives a relay peers whose address takes packets and never answers.
func (r *run) addDeadPeers(hub *lab.Relay, count int) (domains []string, _ error) {
	silent, err := r.lab.Socket()
	if err != nil {
		return nil, err
	}
	for i := range count {
		key, _, err := ed25519.GenerateKey(nil)
		if err != nil {
			return nil, err
		}
		domain := fmt.Sprintf("dead%d.example", i)
		card := config.Card{Domain: domain, Addresses: []string{silent.LocalAddr().String()}, Keys: []ed25519.PublicKey{key}}
		if err := hub.Trust(card); err != nil {
			return nil, err
		}
		domains = append(domains, domain)
	}
	return domains, nil
}

// queueFor sends the same number of messages to each domain.
func queueFor(ctx context.Context, hub *lab.Relay, domains []string, each int) error {
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(4)
	for _, domain := range domains {
		p := newMessagePair(ends{endOf(hub), end{domain: domain}})
		g.Go(func() error { return load.NewFlow(counted(bulk(), each)).Send(ctx, p) })
	}
	return g.Wait()
}

// besideDeadPeers measures bulk to a healthy peer while others have backlogs.
func besideDeadPeers(count int) func(context.Context, *run) error {
	return func(ctx context.Context, r *run) error {
		f, err := r.newFederation(nil)
		if err != nil {
			return err
		}
		dead, err := r.addDeadPeers(f.a, count)
		if err != nil {
			return err
		}
		if err := f.start(ctx); err != nil {
			return err
		}
		if err := queueFor(ctx, f.a, dead, r.count(50_000)); err != nil {
			return err
		}
		_, err = r.meter(ctx, f.messages(), f.processes(), bulk())
		return err
	}
}

func idlePeers(ctx context.Context, r *run) error {
	// The relay is idle once its backoffs have reached retry.max, which with the
	// defaults takes ten dials. The window then spans a wait and a dial for each peer.
	const settling, window = 270 * time.Second, 125 * time.Second
	hub, err := r.newRelay("a.example")
	if err != nil {
		return err
	}
	dead, err := r.addDeadPeers(hub, r.count(1000))
	if err != nil {
		return err
	}
	if err := hub.Start(ctx); err != nil {
		return err
	}
	r.say("filling")
	if err := r.profile(ctx, "fill", []end{endOf(hub)}, func() error { return queueFor(ctx, hub, dead, 1000) }); err != nil {
		return err
	}
	r.say(fmt.Sprint("idling for ", r.duration(settling+window)))
	if err := sleep(ctx, r.duration(settling)); err != nil {
		return err
	}
	var before, after lab.Usage
	err = r.profile(ctx, "idle", []end{endOf(hub)}, func() (err error) {
		if before, err = usageOf(hub.Process); err != nil {
			return err
		}
		if err := sleep(ctx, r.duration(window)); err != nil {
			return err
		}
		after, err = usageOf(hub.Process)
		return err
	})
	if err != nil || after.RSS == 0 {
		return err
	}
	r.announce(peakMemory, mebibytes(after.PeakRSS))
	r.record(idleMemory, mebibytes(after.RSS))
	r.announce(idleCPU, 100*(after.CPU-before.CPU).Seconds()/r.duration(window).Seconds())
	return nil
}
