package cli

import (
	"context"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
)

// By default Go lets the heap double between collections. That is wasteful for
// a large relay, whose heap is mostly caches and indexes without pointers and
// cheap to mark, and has a small one collect all the time.
const (
	gcHeadroomBytes = 32 << 20
	gcPercent       = 25
)

// paceGC lets the heap grow by gcPercent and gcHeadroomBytes between
// collections until ctx ends, unless the operator has set GOGC.
func paceGC(ctx context.Context) {
	if os.Getenv("GOGC") != "" || ctx.Err() != nil {
		return
	}
	// The percentage applies to the sum of these.
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/stack:bytes"}, {Name: "/gc/scan/globals:bytes"}}
	metrics.Read(samples)
	var marked uint64
	for _, s := range samples {
		marked += s.Value.Uint64()
	}
	const smallestHeap = 4 << 20 // The runtime scales this by the percentage too.
	debug.SetGCPercent(gcPercent + int(100*gcHeadroomBytes/max(marked, smallestHeap)))
	runtime.AddCleanup(new(*int), paceGC, ctx) // It runs after the next collection.
}
