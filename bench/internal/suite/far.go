package suite

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/fedrelay/fedrelay/bench/internal/load"
	"github.com/fedrelay/fedrelay/bench/internal/report"
	"github.com/fedrelay/fedrelay/internal/lab"
)

func far() scenario {
	return farLink("far", "4 KiB over a round trip of 100 ms", 0, load.Workload{Duration: 5 * time.Second})
}

// farLossy is decided by where the losses fall: 1,000 messages meet about three,
// and their speed varies threefold. So both subjects send the same number, and
// the link drops the same datagrams of each.
func farLossy() scenario {
	return farLink("far-lossy", "4 KiB over a round trip of 100 ms, at 0.1% loss", 0.001, load.Workload{Count: 4000})
}

// farLink holds fedrelay against a bare QUIC stream on the same link, for the
// count or duration of w. Each runs w twice, and the first takes it past slow start.
func farLink(name, title string, loss float64, w load.Workload) scenario {
	w.Size, w.Batch, w.WindowBytes = 4096, 100, 32<<20
	seed := rand.Uint64() //nolint:gosec // No secret.
	link := func(r *run) *lab.Conditions {
		return &lab.Conditions{Delay: 50 * time.Millisecond, Loss: loss, Seed: seed + uint64(r.round)}
	}
	measure := func(ctx context.Context, r *run, p load.Pair, servers []*lab.Process) error {
		if err := load.NewFlow(r.scaled(w)).Run(ctx, p); err != nil {
			return err
		}
		_, err := r.meter(ctx, p, servers, w)
		return err
	}
	relays := func(ctx context.Context, r *run) error {
		f, err := r.newFederation(link(r))
		if err != nil {
			return err
		}
		if err := f.start(ctx); err != nil {
			return err
		}
		return measure(ctx, r, f.messages(), f.processes())
	}
	bare := func(ctx context.Context, r *run) error {
		p, err := newBarePair(ctx, r.lab, link(r), w.Size)
		if err != nil {
			return err
		}
		return measure(ctx, r, p, nil)
	}
	return scenario{
		name: name, title: title, trials: always(trial{fedrelay, relays}, trial{bareStream, bare}),
		goals: []report.Goal{
			atLeast(report.Must, fedrelay, throughput, 0.8, bareStream),
			atLeast(report.Aim, fedrelay, throughput, 1, bareStream),
		},
	}
}
