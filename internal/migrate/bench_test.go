package migrate_test

import (
	"context"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/fedrelay/fedrelay/internal/migrate"
)

// BenchmarkBackfill copies b.N rows of 256 bytes on the real disk, alone and then
// beside a client that writes without a pause. It reports that client's latency,
// before the backfill and during it.
func BenchmarkBackfill(b *testing.B) {
	text := strings.Repeat("x", 256)
	for _, load := range []string{"idle", "traffic"} {
		b.Run(load, func(b *testing.B) {
			store, err := openBook(b, vfs.Default, b.TempDir(), copying())
			store.must(err)
			defer store.close()
			for first := 0; first < b.N; first += 1000 {
				batch := pages{}
				for page := first; page < min(b.N, first+1000); page++ {
					batch[uint64(page)] = text
				}
				store.must(store.write(batch))
			}
			client := func(ctx context.Context, name string) {
				var took []time.Duration
				for len(took) == 0 || ctx.Err() == nil {
					start := time.Now()
					if err := store.write(pages{rand.Uint64N(uint64(b.N)): text}); err != nil {
						b.Error(err)
					}
					took = append(took, time.Since(start))
				}
				slices.Sort(took)
				b.ReportMetric(float64(took[len(took)/2].Microseconds()), "p50-µs-"+name)
				b.ReportMetric(float64(took[len(took)*99/100].Microseconds()), "p99-µs-"+name)
			}
			b.ResetTimer()
			b.StopTimer()
			var running sync.WaitGroup
			ctx, stop := context.WithCancel(b.Context())
			if load == "traffic" {
				before, cancel := context.WithTimeout(ctx, time.Second)
				client(before, "before")
				cancel()
				running.Go(func() { client(ctx, "during") })
			}
			b.SetBytes(int64(len(text)))
			b.StartTimer()
			store.migrate(migrate.Serving, 1)
			b.StopTimer()
			stop()
			running.Wait()
			b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "rows/s")
		})
	}
}
