// Package report holds what the benchmarks measured, judges it against their
// goals, and writes it as a table, JSON, HTML or SVG.
package report

import (
	"encoding/json"
	"io"
	"slices"
	"time"
)

// Report is one run of the suite.
type Report struct {
	Started time.Time `json:"started"`
	// Machine and Settings are for a person to read.
	Machine   string      `json:"machine"`
	Settings  string      `json:"settings"`
	Scenarios []*Scenario `json:"scenarios"`
	// LeftOut says which scenarios the machine could not run, and why.
	LeftOut []string `json:"left_out,omitempty"`
}

// Scenario is the outcome of one scenario.
type Scenario struct {
	Name     string    `json:"name"`
	Title    string    `json:"title"`
	Figures  []*Figure `json:"figures"`
	Verdicts []Verdict `json:"verdicts"`
	// Error says why it did not finish, in which case it has no verdicts.
	Error string `json:"error,omitempty"`

	// Throughput has messages a second by seconds from the start, and Latency
	// has milliseconds by the share of messages that took no longer.
	Throughput []Curve `json:"-"`
	Latency    []Curve `json:"-"`
}

// Metric is something that can be measured.
type Metric struct {
	Name string `json:"metric"`
	Unit string `json:"unit"`
}

// Key names a figure: a metric of a subject, such as a system or a size.
type Key struct {
	Subject string `json:"subject"`
	Metric
}

// Figure is a metric of a subject, over all runs.
type Figure struct {
	Key
	Median float64   `json:"median"`
	Runs   []float64 `json:"runs"`
	// Ratio is the leading subject's median over this one, if both have the metric.
	Ratio float64 `json:"ratio,omitempty"`
}

// Curve is one run's line in a plot.
type Curve struct {
	Label  string
	Points []Point
}

// Point is a point of a curve.
type Point struct{ X, Y float64 }

// Add records one run's value of a figure.
func (s *Scenario) Add(key Key, value float64) {
	f := s.figure(key)
	if f == nil {
		f = &Figure{Key: key}
		s.Figures = append(s.Figures, f)
	}
	f.Runs = append(f.Runs, value)
	sorted, n := slices.Sorted(slices.Values(f.Runs)), len(f.Runs)
	f.Median = (sorted[(n-1)/2] + sorted[n/2]) / 2
}

func (s *Scenario) figure(key Key) *Figure {
	if i := slices.IndexFunc(s.Figures, func(f *Figure) bool { return f.Key == key }); i >= 0 {
		return s.Figures[i]
	}
	return nil
}

// Compare sets the ratio of a leading subject to each of the others.
func (s *Scenario) Compare(leader string) {
	for _, f := range s.Figures {
		if lead := s.figure(Key{leader, f.Metric}); lead != nil && lead != f && f.Median != 0 {
			f.Ratio = lead.Median / f.Median
		}
	}
}

// WriteJSON writes the report as one object on one line.
func (r *Report) WriteJSON(w io.Writer) error { return json.NewEncoder(w).Encode(r) }

// distinct returns the values that items have of something, in order of appearance.
func distinct[Item any, Value comparable](items []Item, of func(Item) Value) (values []Value) {
	for _, item := range items {
		if v := of(item); !slices.Contains(values, v) {
			values = append(values, v)
		}
	}
	return values
}
