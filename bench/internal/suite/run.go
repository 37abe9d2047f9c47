package suite

import (
	"context"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/fedrelay/fedrelay/bench/internal/load"
	"github.com/fedrelay/fedrelay/bench/internal/report"
	"github.com/fedrelay/fedrelay/internal/lab"
)

// run is one trial under way.
type run struct {
	*options
	lab      *lab.Lab
	result   *report.Scenario
	subject  string
	round    int
	progress func(string)
}

// as returns the same run, with its figures going to another subject.
func (r *run) as(subject string) *run {
	other := *r
	other.subject = subject
	return &other
}

func (r *run) say(text string) { r.progress(r.subject + ": " + text) }

func (r *run) count(full int) int { return max(1, int(math.Round(float64(full)*r.scale))) }

func (r *run) duration(full time.Duration) time.Duration {
	return time.Duration(float64(full) * r.scale)
}

// scaled returns a workload with its count or duration at the suite's scale.
func (r *run) scaled(w load.Workload) load.Workload {
	if w.Duration = r.duration(w.Duration); w.Count > 0 {
		w.Count = r.count(w.Count)
	}
	return w
}

func (r *run) record(metric report.Metric, value float64) {
	r.result.Add(report.Key{Subject: r.subject, Metric: metric}, value)
}

// announce records a figure that is worth a line of progress.
func (r *run) announce(metric report.Metric, value float64) {
	r.record(metric, value)
	r.say(metric.Show(value))
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }

func mebibytes(bytes int64) float64 { return float64(bytes) / (1 << 20) }

// warmUp passes one message, so that connections are up and stores open.
func warmUp(ctx context.Context, p load.Pair, size int) error {
	return load.NewFlow(load.Workload{Size: size, Batch: 1, Count: 1}).Run(ctx, p)
}

// stream runs a timed workload through a pair, and records its speed.
func (r *run) stream(ctx context.Context, p load.Pair, w load.Workload) (*load.Flow, error) {
	w = r.scaled(w)
	var flow *load.Flow
	err := r.profiled(ctx, p, "stream", func() error {
		flow = load.NewFlow(w)
		return flow.Run(ctx, p)
	})
	if err != nil {
		return nil, err
	}
	got := &flow.Received
	if w.Rate > 0 {
		r.announce(latencyP50, milliseconds(got.Latency.Quantile(0.5)))
		r.record(latencyP99, milliseconds(got.Latency.Quantile(0.99)))
	} else {
		r.announce(throughput, got.Rate())
	}
	r.plotThroughput(r.subject, got)
	r.plotLatency(got)
	return flow, nil
}

// fill sends a flow that nobody receives yet.
func (r *run) fill(ctx context.Context, p load.Pair, flow *load.Flow) error {
	r.say("filling")
	if err := r.profiled(ctx, p, "fill", func() error { return flow.Send(ctx, p) }); err != nil {
		return err
	}
	r.announce(fillSpeed, flow.Sent.Rate())
	r.plotThroughput(r.subject+", filling", &flow.Sent)
	return nil
}

// drain receives what fill has sent, and records its speed as a metric.
func (r *run) drain(ctx context.Context, p load.Pair, flow *load.Flow, speed report.Metric) error {
	if err := r.profiled(ctx, p, "drain", func() error { return flow.Receive(ctx, p) }); err != nil {
		return err
	}
	r.announce(speed, flow.Received.Rate())
	r.plotThroughput(r.subject+", draining", &flow.Received)
	return nil
}

func (r *run) plotThroughput(label string, result *load.Result) {
	const maxPoints = 60
	curve := report.Curve{Label: label}
	var from time.Duration
	for slots := range slices.Chunk(result.Timeline, max(2, len(result.Timeline)/maxPoints)) {
		messages, span := 0, time.Duration(len(slots))*load.Slot
		for _, n := range slots {
			messages += n
		}
		if from += span; from <= result.Elapsed { // Part of a span would show as a drop.
			curve.Points = append(curve.Points, report.Point{X: from.Seconds(), Y: float64(messages) / span.Seconds()})
		}
	}
	r.result.Throughput = append(r.result.Throughput, curve)
}

func (r *run) plotLatency(result *load.Result) {
	curve := report.Curve{Label: r.subject}
	for tenths := range 31 { // of a power of ten, from p0 to p99.9
		share := 1 - math.Pow(10, -float64(tenths)/10)
		curve.Points = append(curve.Points, report.Point{X: share, Y: milliseconds(result.Latency.Quantile(share))})
	}
	r.result.Latency = append(r.result.Latency, curve)
}

// usageOf adds up the CPU time and the writes of processes, and takes the
// greatest of their memory. It is zero on a system that cannot tell.
func usageOf(processes ...*lab.Process) (total lab.Usage, _ error) {
	for _, p := range processes {
		u, err := p.Usage()
		if err != nil && !errors.Is(err, errors.ErrUnsupported) {
			return total, err
		}
		total = lab.Usage{
			CPU: total.CPU + u.CPU, Written: total.Written + u.Written,
			RSS: max(total.RSS, u.RSS), PeakRSS: max(total.PeakRSS, u.PeakRSS),
		}
	}
	return total, nil
}

// recordUsage leaves out a figure that is zero: the system did not tell, and a
// goal must not hold for that.
func (r *run) recordUsage(metric report.Metric, value float64) {
	if value > 0 {
		r.record(metric, value)
	}
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(d):
		return nil
	}
}
