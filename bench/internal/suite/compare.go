package suite

import (
	"context"

	"github.com/fedrelay/fedrelay/bench/internal/load"
	"github.com/fedrelay/fedrelay/bench/internal/report"
	"github.com/fedrelay/fedrelay/internal/lab"
)

// comparison puts one workload through fedrelay and each rival. A workload
// without order is one of records.
func comparison(name, title string, w load.Workload, goals ...report.Goal) scenario {
	records := w.Unordered
	trials := againstRivals(w, func(ctx context.Context, r *run) error {
		p, servers, err := r.anyPair(ctx, records)
		if err != nil {
			return err
		}
		return r.compare(ctx, p, servers, w)
	})
	return scenario{name: name, title: title, trials: trials, goals: goals, compares: true, anyPair: true, records: records}
}

// againstRivals returns fedrelay's own trial, and one of the workload for each rival.
func againstRivals(w load.Workload, own func(context.Context, *run) error) func(*Suite) []trial {
	return func(s *Suite) []trial {
		trials := []trial{{fedrelay, own}}
		for _, rival := range s.rivals {
			trials = append(trials, trial{rival.Name, func(ctx context.Context, r *run) error {
				p, servers, err := rival.Start(ctx, r.lab, w.Unordered)
				if err != nil {
					return err
				}
				return r.compare(ctx, p, servers, w)
			}})
		}
		return trials
	}
}

func (r *run) compare(ctx context.Context, p load.Pair, servers []*lab.Process, w load.Workload) error {
	flow, err := r.meter(ctx, p, servers, w)
	if err == nil && w.Batch == 1 { // A rival may return from a batch before it has committed.
		r.record(commitP99, milliseconds(flow.Sent.Latency.Quantile(0.99)))
	}
	return err
}

// meter warms a pair up, streams a workload, and records what that took of the servers.
func (r *run) meter(ctx context.Context, p load.Pair, servers []*lab.Process, w load.Workload) (*load.Flow, error) {
	if err := warmUp(ctx, p, w.Size); err != nil {
		return nil, err
	}
	before, err := usageOf(servers...)
	if err != nil {
		return nil, err
	}
	flow, err := r.stream(ctx, p, w)
	if err != nil {
		return nil, err
	}
	after, err := usageOf(servers...)
	if err != nil {
		return nil, err
	}
	messages := float64(flow.Received.Messages)
	r.recordUsage(cpuEach, float64((after.CPU-before.CPU).Microseconds())/messages)
	r.recordUsage(peakMemory, mebibytes(after.PeakRSS))
	// Each server has to write each payload once.
	r.recordUsage(amplification, float64(after.Written-before.Written)/(messages*float64(2*w.Size)))
	return flow, nil
}

// cost runs bulk through a link even if the flags ask for none, to count its bytes.
func cost(ctx context.Context, r *run) error {
	f, err := r.newFederation(new(r.conditions()))
	if err != nil {
		return err
	}
	if err := f.start(ctx); err != nil {
		return err
	}
	flow, err := r.meter(ctx, f.messages(), f.processes(), bulk())
	if err != nil {
		return err
	}
	r.record(commitP99, milliseconds(flow.Sent.Latency.Quantile(0.99)))
	r.record(wireEach, float64(f.link.Bytes())/float64(flow.Received.Messages))
	return nil
}
