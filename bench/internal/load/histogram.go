package load

import (
	"math"
	"time"
)

// bucketsPerE makes each bucket 1% wider than the one before.
const bucketsPerE = 100

// Histogram holds any number of durations, each to within 1%.
type Histogram struct {
	buckets []int
	total   int
}

func (h *Histogram) add(d time.Duration, count int) {
	i := int(math.Round(math.Log(float64(max(d, 1))) * bucketsPerE))
	for len(h.buckets) <= i {
		h.buckets = append(h.buckets, 0)
	}
	h.buckets[i] += count
	h.total += count
}

// Quantile returns the least duration that a share q of all do not exceed.
func (h *Histogram) Quantile(q float64) time.Duration {
	left := max(1, int(math.Ceil(q*float64(h.total))))
	for i, count := range h.buckets {
		if left -= count; left <= 0 {
			return time.Duration(math.Exp(float64(i) / bucketsPerE))
		}
	}
	return 0
}
