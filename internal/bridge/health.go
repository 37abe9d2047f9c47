package bridge

import (
	"log/slog"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// database is the name under which the checks of the database itself fail.
const database = "database"

// health is what is wrong with a bridge, and how far behind it is.
type health struct {
	log     *slog.Logger
	up, lag *prometheus.Desc

	mu       sync.Mutex
	failures map[string]error
	lags     map[string]time.Duration
}

func newHealth(log *slog.Logger) *health {
	return &health{
		log: log, failures: map[string]error{}, lags: map[string]time.Duration{},
		up:  prometheus.NewDesc("fedrelay_postgres_up", "Whether the database is in use, with no part of the bridge failing.", nil, nil),
		lag: prometheus.NewDesc("fedrelay_postgres_lag_seconds", "How long the oldest work of a part of the bridge has waited.", []string{"part"}, nil),
	}
}

// report notes a part's failure, or with nil its recovery. It logs only changes.
func (h *health) report(part string, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch last := h.failures[part]; {
	case err != nil && (last == nil || last.Error() != err.Error()):
		h.log.Warn("postgres failing", "part", part, "error", err)
	case err == nil && last != nil:
		h.log.Info("postgres working", "part", part)
	}
	h.failures[part] = err
}

// behind notes how long a part's oldest work has waited. It is zero once there is none.
func (h *health) behind(part string, lag time.Duration) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.lags[part] = max(0, lag)
}

func (h *health) Describe(to chan<- *prometheus.Desc) {
	to <- h.up
	to <- h.lag
}

func (h *health) Collect(to chan<- prometheus.Metric) {
	h.mu.Lock()
	defer h.mu.Unlock()
	up := 0.0
	if _, checked := h.failures[database]; checked {
		up = 1
	}
	for _, err := range h.failures {
		if err != nil {
			up = 0
		}
	}
	to <- prometheus.MustNewConstMetric(h.up, prometheus.GaugeValue, up)
	for part, lag := range h.lags {
		to <- prometheus.MustNewConstMetric(h.lag, prometheus.GaugeValue, lag.Seconds(), part)
	}
}
