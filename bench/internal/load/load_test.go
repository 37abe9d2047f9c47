package load

import (
	"bytes"
	"compress/flate"
	"context"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

// memoryPair is a queue whose calls take a millisecond.
type memoryPair struct {
	// stall is called in each Send, and fetchLimit bounds each Fetch if it is set.
	stall      func()
	fetchLimit int

	mu    sync.Mutex
	queue [][]byte
	boxes map[int]int
}

func (p *memoryPair) Send(_ context.Context, mailbox int, batch []Message) error {
	time.Sleep(time.Millisecond)
	if p.stall != nil {
		p.stall()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.boxes == nil {
		p.boxes = map[int]int{}
	}
	p.boxes[mailbox] += len(batch)
	for _, m := range batch {
		p.queue = append(p.queue, bytes.Clone(m.Payload))
	}
	return nil
}

func (p *memoryPair) Fetch(context.Context) ([][]byte, error) {
	time.Sleep(time.Millisecond)
	p.mu.Lock()
	defer p.mu.Unlock()
	n := len(p.queue)
	if p.fetchLimit > 0 {
		n = min(n, p.fetchLimit)
	}
	payloads := p.queue[:n]
	p.queue = p.queue[n:]
	return payloads, nil
}

func TestEveryFaultIsCaught(t *testing.T) {
	type queue = [][]byte
	var (
		intact     = func(q queue) queue { return q }
		drop       = func(q queue) queue { return slices.Delete(q, 4, 5) }
		dropLast   = func(q queue) queue { return q[:len(q)-1] }
		repeat     = func(q queue) queue { return slices.Insert(q, 6, q[2]) }
		repeatLast = func(q queue) queue { return append(q, q[len(q)-1]) }
		swap       = func(q queue) queue { q[3], q[7] = q[7], q[3]; return q }
		earlyTwice = func(q queue) queue { return slices.Insert(q, 0, q[5], q[5]) }
		damage     = func(q queue) queue { q[5][60]++; return q }
	)
	for name, c := range map[string]struct {
		fault     func(queue) queue
		unordered bool
		want      string
	}{
		"intact":             {intact, false, ""},
		"lost":               {drop, false, "message 4 of lane 0 is lost or out of order"},
		"lost at the end":    {dropLast, false, "1 messages are lost"},
		"repeated":           {repeat, false, "message 2 of lane 0 was repeated"},
		"repeated after all": {repeatLast, false, "message 9 of lane 0 was repeated"},
		"out of order":       {swap, false, "message 3 of lane 0 is lost or out of order"},
		"damaged":            {damage, false, "damaged"},
		"records reordered":  {swap, true, ""},
		"record lost":        {drop, true, "1 messages are lost"},
		"record repeated":    {earlyTwice, true, "message 5 of lane 0 was repeated"},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				p, f := &memoryPair{fetchLimit: 1}, NewFlow(Workload{Size: 64, Batch: 4, Count: 10, Unordered: c.unordered})
				if err := f.Send(t.Context(), p); err != nil {
					t.Fatal(err)
				}
				p.queue = c.fault(p.queue)
				err := f.Receive(t.Context(), p)
				if (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
					t.Errorf("got %v, want %q", err, c.want)
				}
			})
		})
	}
}

func run(t *testing.T, w Workload, p Pair) *Flow {
	t.Helper()
	f := NewFlow(w)
	if err := f.Run(t.Context(), p); err != nil {
		t.Fatal(err)
	}
	return f
}

func TestStallCountsAgainstEveryMessageBehindIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := &memoryPair{stall: sync.OnceFunc(func() { time.Sleep(time.Second) })}
		f := run(t, Workload{Size: 64, Batch: 1, Rate: 100, Duration: 4 * time.Second}, p)
		// A hundred were due during the stall, so the slowest tenth waited over 0.6 s.
		p50, p90 := f.Received.Latency.Quantile(0.5), f.Received.Latency.Quantile(0.9)
		if f.Received.Messages != 400 || p50 > 3*time.Millisecond || p90 < 600*time.Millisecond || p90 > 700*time.Millisecond {
			t.Errorf("%d messages, p50 %v, p90 %v", f.Received.Messages, p50, p90)
		}
	})
}

func TestSlowDeliveryHoldsProducersBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := run(t, Workload{Size: 4096, Batch: 100, Duration: 3 * time.Second}, &memoryPair{fetchLimit: 1})
		if rate := f.Received.Rate(); rate < 990 || rate > 1000 || f.Received.Elapsed > 5*time.Second {
			t.Errorf("%v a second for %v, of a pair that delivers 1,000", rate, f.Received.Elapsed)
		}
	})
}

func TestEachMailboxGetsItsShare(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := new(memoryPair)
		run(t, Workload{Size: 64, Batch: 10, Producers: 7, Mailboxes: 100, Count: 1000}, p)
		for mailbox := range 100 {
			if p.boxes[mailbox] != 10 {
				t.Fatalf("mailbox %d got %d messages", mailbox, p.boxes[mailbox])
			}
		}
	})
}

func TestPayloadsDoNotCompress(t *testing.T) {
	var packed bytes.Buffer
	w, _ := flate.NewWriter(&packed, flate.BestCompression)
	for _, m := range newGenerator(Workload{Size: 64, Batch: 1000}).next(1000, stamp{}) {
		_, _ = w.Write(m.Payload)
	}
	if err := w.Close(); err != nil || packed.Len() < 64_000 {
		t.Errorf("64,000 bytes came to %d (%v)", packed.Len(), err)
	}
}
