package load

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
)

const (
	// patience is how long a call may take, and how long nothing may arrive
	// before the rest counts as lost.
	patience = time.Minute
	// minWindowBytes may always be on their way.
	minWindowBytes = 1 << 20
)

// Flow is one workload on its way through a pair. Call Run, or else Send and
// then Receive, which passes it all through the queues.
type Flow struct {
	// Sent and Received are complete once those calls return.
	Sent, Received Result

	workload Workload
	made     time.Time
	verifier verifier

	mu      sync.Mutex // guards both results, and the rest
	room    sync.Cond
	live    bool // the consumer runs beside the producers
	claimed int  // messages whose call has begun
	allSent bool
}

// NewFlow returns a flow of which nothing has been sent.
func NewFlow(w Workload) *Flow {
	w.Producers, w.Mailboxes = max(w.Producers, 1), max(w.Mailboxes, 1)
	f := &Flow{workload: w, made: time.Now(), verifier: newVerifier(w)}
	f.room.L = &f.mu
	return f
}

func (f *Flow) now() time.Duration { return time.Since(f.made) }

// Run sends and receives at once.
func (f *Flow) Run(ctx context.Context, p Pair) error {
	f.live = true
	g, ctx := errgroup.WithContext(ctx)
	g.Go(func() error { return f.Send(ctx, p) })
	g.Go(func() error { return f.Receive(ctx, p) })
	return g.Wait()
}

// Send runs the producers to the end of the workload.
func (f *Flow) Send(ctx context.Context, p Pair) error {
	g, ctx := errgroup.WithContext(ctx)
	defer context.AfterFunc(ctx, f.wake)()
	start := f.now()
	for i := range f.workload.Producers {
		g.Go(func() error { return f.produce(ctx, p, i, start) })
	}
	err := g.Wait()
	f.mu.Lock()
	defer f.mu.Unlock()
	f.allSent = err == nil
	return err
}

func (f *Flow) wake() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.room.Broadcast()
}

// produce sends to every lane whose number, modulo the producers, is its own.
func (f *Flow) produce(ctx context.Context, p Pair, producer int, start time.Duration) error {
	w := f.workload
	ctx, watchdog, stop := watch(ctx)
	defer stop()
	messages, lane, round := newGenerator(w), producer, 0
	for {
		due, count := f.claim(ctx, start, round*w.lanes()+lane)
		if count == 0 {
			return context.Cause(ctx)
		}
		// A call that is late is timed from when it was due, so that a stall counts
		// against every message behind it. A timer's own lateness does not count.
		if early := due - f.now(); early > 0 {
			time.Sleep(early)
			due = f.now()
		}
		batch := messages.next(count, stamp{uint32(lane), uint64(round * w.Batch), due})
		watchdog.Reset(patience)
		if err := p.Send(ctx, lane%w.Mailboxes, batch); err != nil {
			return fmt.Errorf("send: %w", explain(ctx, err))
		}
		watchdog.Stop()
		f.mu.Lock()
		now := f.now()
		f.Sent.count(count, now-start)
		f.Sent.Latency.add(now-due, count)
		f.mu.Unlock()
		if lane += w.Producers; lane >= w.lanes() {
			lane, round = producer, round+1
		}
	}
}

// claim waits for room, and returns when the workload's nth call is due and how
// many messages it takes: none once the workload is over.
func (f *Flow) claim(ctx context.Context, start time.Duration, n int) (due time.Duration, count int) {
	w := f.workload
	f.mu.Lock()
	defer f.mu.Unlock()
	for !f.hasRoom() && ctx.Err() == nil {
		f.room.Wait()
	}
	due, count = f.now(), w.Batch
	if w.Rate > 0 {
		due = start + time.Duration(float64(n*w.Batch)/w.Rate*float64(time.Second))
	}
	if w.Count > 0 {
		count = max(0, min(count, w.Count-n*w.Batch))
	} else if n > 0 && due-start >= w.Duration {
		count = 0
	}
	if ctx.Err() != nil {
		return 0, 0
	}
	f.claimed += count
	return due, count
}

// hasRoom keeps about a second's worth of messages on their way. That is enough
// to fill any link, and yet a run ends soon after its duration when the first
// end takes messages much faster than the pair delivers them.
func (f *Flow) hasRoom() bool {
	w := f.workload
	if !f.live || w.Rate > 0 {
		return true
	}
	perSecond := int(float64(f.Received.Messages) / max(f.Received.Elapsed.Seconds(), 1))
	return f.claimed-f.Received.Messages < max(perSecond, max(minWindowBytes, w.WindowBytes)/w.Size, 2*w.Producers*w.Batch)
}

// Receive runs the consumer until it has all that is sent. It fails if a
// message is lost, repeated, damaged or out of order.
func (f *Flow) Receive(ctx context.Context, p Pair) error {
	ctx, watchdog, stop := watch(ctx)
	defer stop()
	watchdog.Reset(patience)
	start := f.now()
	// One more fetch follows the last message, to acknowledge it and to catch a repeat.
	for complete := false; !complete; {
		f.mu.Lock()
		missing := f.claimed - f.Received.Messages
		complete = f.allSent && missing <= 0
		f.mu.Unlock()

		payloads, err := p.Fetch(ctx)
		if errors.Is(context.Cause(ctx), errStalled) && missing > 0 {
			return fmt.Errorf("%d messages are lost: %w", missing, errStalled)
		}
		if err != nil || ctx.Err() != nil {
			return fmt.Errorf("fetch: %w", explain(ctx, err))
		}
		if len(payloads) > 0 {
			watchdog.Reset(patience)
			if err := f.arrive(payloads, start); err != nil {
				return err
			}
		}
	}
	return nil
}

func (f *Flow) arrive(payloads [][]byte, start time.Duration) error {
	now := f.now()
	for _, payload := range payloads {
		s, err := readStamp(payload)
		if err != nil {
			return err
		}
		if err := f.verifier.accept(s); err != nil {
			return err
		}
		f.Received.Latency.add(now-s.due, 1) // Only the consumer touches this.
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.Received.count(len(payloads), now-start)
	if f.hasRoom() {
		f.room.Broadcast()
	}
	return nil
}

var errStalled = fmt.Errorf("no progress for %v", patience)

// watch returns a context that ends with errStalled if the watchdog is set and
// runs out. Unlike a deadline on each call, it costs a call no allocation.
func watch(ctx context.Context) (_ context.Context, watchdog *time.Timer, stop func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	watchdog = time.AfterFunc(patience, func() { cancel(errStalled) })
	watchdog.Stop()
	return ctx, watchdog, func() { watchdog.Stop(); cancel(nil) }
}

// explain prefers the reason for which a context ended to what that did to a call.
func explain(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}
