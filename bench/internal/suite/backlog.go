package suite

import (
	"context"
	"errors"
	"time"

	"github.com/fedrelay/fedrelay/bench/internal/load"
	"github.com/fedrelay/fedrelay/internal/lab"
	"github.com/fedrelay/fedrelay/internal/refusal"
	"github.com/fedrelay/fedrelay/relay/apiv1"
	"github.com/fedrelay/fedrelay/relay/client"
)

// fullQueue is what a queue holds by default, and how many ids it remembers.
const fullQueue = 10_000_000

// counted ends a workload after a number of messages.
func counted(w load.Workload, count int) load.Workload {
	w.Count, w.Duration = count, 0
	return w
}

// spreadOver sends a million messages, ten to a call, and only then fetches
// them, so that all of the mailboxes hold messages at once.
func spreadOver(mailboxes int) func(context.Context, *run) error {
	return func(ctx context.Context, r *run) error {
		w := load.Workload{Size: 256, Batch: 10, Producers: 64, Mailboxes: r.count(mailboxes), Count: 10 * r.count(100_000)}
		p, servers, err := r.anyPair(ctx, false)
		if err != nil {
			return err
		}
		if err := warmUp(ctx, p, w.Size); err != nil {
			return err
		}
		flow := load.NewFlow(w)
		if err := r.fill(ctx, p, flow); err != nil {
			return err
		}
		if err := r.drain(ctx, p, flow, drainSpeed); err != nil {
			return err
		}
		r.record(throughput, float64(w.Count)/(flow.Sent.Elapsed+flow.Received.Elapsed).Seconds())
		used, err := usageOf(servers...)
		r.recordUsage(peakMemory, mebibytes(used.PeakRSS))
		return err
	}
}

func smallBacklog(ctx context.Context, r *run) error {
	f, err := r.newFederation(nil)
	if err != nil {
		return err
	}
	if err := f.start(ctx); err != nil {
		return err
	}
	return r.backlog(ctx, f, r.count(fullQueue/10))
}

// largeBacklog also measures what the backlog leaves behind, in speed and on
// disk, which spares a second fill.
func largeBacklog(ctx context.Context, r *run) error {
	f, err := r.newFederation(nil)
	if err != nil {
		return err
	}
	if err := f.start(ctx); err != nil {
		return err
	}
	if err := r.backlog(ctx, f, r.count(fullQueue)); err != nil {
		return err
	}
	ids, p := r.count(fullQueue), f.messages()
	for range r.runs {
		flow, err := r.as(later).stream(ctx, p, bulk())
		if err != nil {
			return err
		}
		ids += flow.Received.Messages
		// The first speed comes from a new pair each time, so that the two alternate.
		if err := r.as(first).freshBulk(ctx); err != nil {
			return err
		}
	}
	return r.as(later).awaitDisk(ctx, f, min(ids, fullQueue))
}

func (r run) freshBulk(ctx context.Context) (err error) {
	if r.lab, err = lab.New(r.scratch); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.lab.Close()) }()
	p, _, err := r.anyPair(ctx, false)
	if err != nil {
		return err
	}
	if err := warmUp(ctx, p, bulk().Size); err != nil {
		return err
	}
	_, err = r.stream(ctx, p, bulk())
	return err
}

// backlog fills a's queue while b is down, and drains it when b is back. It
// kills a before and after the fill.
func (r *run) backlog(ctx context.Context, f federation, count int) error {
	p := f.messages()
	if err := warmUp(ctx, p, bulk().Size); err != nil {
		return err
	}
	// A clean stop syncs that the warm-up has left the queue, which is to be filled to its limit.
	if err := errors.Join(awaitEmpty(ctx, f.a), f.b.Stop(), f.a.Stop()); err != nil {
		return err
	}
	if err := f.a.Start(ctx); err != nil {
		return err
	}
	killed := time.Now()
	if err := restart(ctx, f.a); err != nil {
		return err
	}
	r.record(restartEmpty, milliseconds(time.Since(killed)))

	flow := load.NewFlow(counted(bulk(), count))
	if err := r.fill(ctx, p, flow); err != nil {
		return err
	}
	filling, usageErr := usageOf(f.a.Process)
	disk, diskErr := lab.DiskBytes(f.a.Dir)
	if err := errors.Join(usageErr, diskErr); err != nil {
		return err
	}
	r.record(diskEach, float64(disk)/float64(count))
	if err := r.restartFull(ctx, f); err != nil {
		return err
	}

	if err := f.b.Start(ctx); err != nil {
		return err
	}
	if err := r.drain(ctx, p, flow, drainSpeed); err != nil {
		return err
	}
	draining, err := usageOf(f.processes()...)
	r.recordUsage(peakMemory, mebibytes(max(filling.PeakRSS, draining.PeakRSS)))
	return err
}

func awaitEmpty(ctx context.Context, r *lab.Relay) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	for {
		status, err := r.Client.Status(ctx, &apiv1.StatusRequest{})
		if err != nil || status.GetPeers()[0].GetQueued() == 0 {
			return err
		}
		if err := sleep(ctx, 10*time.Millisecond); err != nil {
			return err
		}
	}
}

func restart(ctx context.Context, r *lab.Relay) error {
	if err := r.Kill(); err != nil {
		return err
	}
	r.Client.Close() // Its connections are dead, and it might not notice before the next call.
	return r.Start(ctx)
}

// restartFull times a lookup too, as a relay is ready before it has loaded the
// ids that the first Send will need.
func (r *run) restartFull(ctx context.Context, f federation) error {
	killed := time.Now()
	if err := restart(ctx, f.a); err != nil {
		return err
	}
	r.record(restartFull, milliseconds(time.Since(killed)))
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	_, err := f.a.Client.Trace(ctx, &apiv1.TraceRequest{To: f.b.Domain, Mailbox: "unused", Id: "unused"})
	if client.Reason(err) != string(refusal.NotFound) {
		return errors.Join(errors.New("an id that was never sent was not reported as NOT_FOUND"), err)
	}
	r.record(firstAnswer, milliseconds(time.Since(killed)))
	return nil
}

// awaitDisk gives the relays time to compact, and records the larger directory.
func (r *run) awaitDisk(ctx context.Context, f federation, ids int) error {
	r.say("waiting for the disk to be given back")
	deadline := time.Now().Add(r.duration(90 * time.Second))
	for {
		a, errA := lab.DiskBytes(f.a.Dir)
		b, errB := lab.DiskBytes(f.b.Dir)
		if err := errors.Join(errA, errB); err != nil {
			return err
		}
		if each := float64(max(a, b)) / float64(ids); each <= idsAlone || time.Now().After(deadline) {
			r.announce(diskLeft, each)
			return nil
		}
		if err := sleep(ctx, r.duration(time.Second)); err != nil {
			return err
		}
	}
}

// newMember writes records at a before b has ever run, and times b's catching up.
func newMember(records int) func(context.Context, *run) error {
	return func(ctx context.Context, r *run) error {
		f, err := r.newFederation(nil)
		if err != nil {
			return err
		}
		p, err := f.records()
		if err != nil {
			return err
		}
		if err := f.a.Start(ctx); err != nil {
			return err
		}
		flow := load.NewFlow(counted(puts(), r.count(records)))
		if err := r.fill(ctx, p, flow); err != nil {
			return err
		}
		// The writer starts anew, so that its peak memory is that of serving the member.
		if err := f.a.Stop(); err != nil {
			return err
		}
		if err := f.start(ctx); err != nil {
			return err
		}
		if err := r.drain(ctx, p, flow, throughput); err != nil {
			return err
		}
		used, err := usageOf(f.processes()...)
		r.recordUsage(peakMemory, mebibytes(used.PeakRSS))
		return err
	}
}
