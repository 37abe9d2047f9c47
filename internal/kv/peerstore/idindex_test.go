package peerstore

import (
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"
)

// Few shards and fingerprints make long probes, wrap-around and equal slots common.
func TestIndexAgreesWithAMap(t *testing.T) {
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		ids := make([]idHash, 300)
		for i := range ids {
			binary.BigEndian.PutUint32(ids[i][:], uint32(i)*uint32(1+seed*seed*40_000)+1)
		}
		var index idIndex
		want := map[idHash][]uint32{}
		for step := range 6000 {
			id, block := ids[random.IntN(len(ids))], random.Uint32N(3)
			if grow := step < 2000; random.IntN(10) < 1 || (grow && random.IntN(10) < 7) {
				index.insert(id, uint64(block))
				want[id] = append(want[id], block)
			} else if index.remove(id, uint64(block)); slices.Contains(want[id], block) {
				i := slices.Index(want[id], block)
				want[id] = slices.Delete(want[id], i, i+1)
			}
			id = ids[random.IntN(len(ids))]
			if got := slices.Sorted(index.candidates(id)); !slices.Equal(got, slices.Sorted(slices.Values(want[id]))) {
				t.Fatalf("seed %d, step %d: got %v, want %v", seed, step, got, want[id])
			}
		}
	}
}

func BenchmarkIndex(b *testing.B) {
	var index idIndex
	random, n := rand.NewChaCha8([32]byte{}), 0
	for ; b.Loop(); n++ {
		var id idHash
		_, _ = random.Read(id[:])
		for range index.candidates(id) {
			break
		}
		index.insert(id, uint64(n/1000))
	}
	bytes := 0
	for _, shard := range index {
		bytes += len(shard.slots) * int(unsafe.Sizeof(shard.slots[0]))
	}
	b.ReportMetric(float64(bytes)/float64(n), "B/id")
}
