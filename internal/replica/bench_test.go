package replica_test

import (
	"context"
	"fmt"
	"path/filepath"
	"testing"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/bloom"
	"github.com/cockroachdb/pebble/v2/vfs"
)

// The benchmarks use the real disk, and pipes for a network. Those that take a
// size are meant for -benchtime 1x.

func realMachine(tb testing.TB) machine { return machine{disk: vfs.Default, dir: tb.TempDir()} }

// An operation is one record of 256 bytes, synced at both members.
func BenchmarkReplicatedPuts(bench *testing.B) {
	collection := shared([]string{a, b})
	x, y := realMachine(bench).start(bench, a, collection), realMachine(bench).start(bench, b, collection)
	connect(x, y)
	bench.ResetTimer()
	x.fill(bench.N, 100, noise(256))
	y.awaitRecords(bench.N)
	bench.ReportMetric(float64(bench.N)/bench.Elapsed().Seconds(), "records/s")
}

func BenchmarkNewMember(bench *testing.B) {
	for _, n := range []int{100_000, 1_000_000} {
		bench.Run(fmt.Sprint(n), func(bench *testing.B) {
			collection := shared([]string{a}, b)
			x := realMachine(bench).start(bench, a, collection)
			x.fill(n, 1000, noise(256))
			for bench.Loop() {
				y := realMachine(bench).start(bench, b, collection)
				_, cut := connect(x, y)
				y.awaitRecords(n)
				cut()
				y.stop()
			}
			bench.ReportMetric(float64(n*bench.N)/bench.Elapsed().Seconds(), "records/s")
		})
	}
}

func BenchmarkTenDifferencesInAMillion(bench *testing.B) {
	for bench.Loop() {
		bench.ReportMetric(float64(costOfTenDifferences(bench, realMachine(bench), realMachine(bench), 1_000_000)), "bytes")
	}
}

// It measures the tables of both stores, after the names have been forgotten
// and everything has been compacted.
func BenchmarkTombstoneSize(bench *testing.B) {
	const n = 100_000
	for _, owned := range []bool{false, true} {
		bench.Run(fmt.Sprint("owned=", owned), func(bench *testing.B) {
			for bench.Loop() {
				m, collection := realMachine(bench), shared([]string{a})
				collection.Owned = owned
				s := m.start(bench, a, collection)
				s.fill(n, 1000, noise(256))
				s.fill(n, 1000, remove)
				for more := true; more; {
					var err error
					more, err = s.store.Expire(0)
					must(bench, err)
				}
				s.stop()
				for _, dir := range []string{"data", "ledger"} {
					size := compactedSize(bench, filepath.Join(m.dir, dir, "collections", notes))
					bench.ReportMetric(float64(size)/n, dir+"-bytes")
				}
			}
		})
	}
}

func compactedSize(tb testing.TB, dir string) uint64 {
	db, err := pebble.Open(dir, compactOptions(tb))
	must(tb, err)
	defer func() { must(tb, db.Close()) }()
	must(tb, db.Compact(context.Background(), []byte{0}, []byte{0xff}, false))
	return uint64(db.Metrics().Total().TablesSize)
}

// quiet is a logger for Pebble that passes on only what is wrong.
type quiet struct{ testing.TB }

func (quiet) Infof(string, ...any) {}

// compactOptions are those of the engine that decide a table's size.
func compactOptions(tb testing.TB) *pebble.Options {
	o := &pebble.Options{ErrorIfNotExists: true, Logger: quiet{tb}}
	o.ApplyCompressionSettings(func() pebble.DBCompressionSettings { return pebble.DBCompressionNone })
	o.Levels[0].FilterPolicy = bloom.FilterPolicy(10)
	return o
}
