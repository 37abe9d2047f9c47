package server

import (
	"maps"

	"github.com/prometheus/client_golang/prometheus"
)

// series writes metrics that share the start of their name, and some labels.
type series struct {
	out    chan<- prometheus.Metric
	prefix string
	labels prometheus.Labels
}

func (s series) with(label, value string) series {
	labels := prometheus.Labels{label: value}
	maps.Copy(labels, s.labels)
	s.labels = labels
	return s
}

func (s series) gauge(name, help string, value uint64) {
	s.emit(prometheus.GaugeValue, name, help, float64(value))
}

func (s series) counter(name, help string, value uint64) {
	s.emit(prometheus.CounterValue, name, help, float64(value))
}

// state writes 1 for the current state, and 0 for each of the others.
func (s series) state(name, help, current string, all ...string) {
	for _, state := range all {
		var value uint64
		if state == current {
			value = 1
		}
		s.with("state", state).gauge(name, help, value)
	}
}

func (s series) emit(kind prometheus.ValueType, name, help string, value float64) {
	desc := prometheus.NewDesc("fedrelay_"+s.prefix+name, help, nil, s.labels)
	metric, err := prometheus.NewConstMetric(desc, kind, value)
	if err != nil {
		metric = prometheus.NewInvalidMetric(desc, err)
	}
	s.out <- metric
}
