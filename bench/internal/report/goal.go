package report

import "fmt"

// Level says how much a goal matters.
type Level string

// A figure must reach some bounds, and aims at others.
const (
	Must Level = "must"
	Aim  Level = "aim"
)

// Goal bounds a figure, or its ratio to a baseline.
type Goal struct {
	Level    Level   `json:"level"`
	Figure   Key     `json:"figure"`
	Baseline Key     `json:"baseline,omitzero"`
	AtMost   bool    `json:"at_most"`
	Bound    float64 `json:"bound"`
}

// Outcome says whether a goal is met.
type Outcome string

// A goal is unmeasured if its figure or its baseline is.
const (
	Holds      Outcome = "holds"
	Misses     Outcome = "misses"
	Unmeasured Outcome = "unmeasured"
)

// Verdict is a goal, and what became of it.
type Verdict struct {
	Goal
	// Value is the figure's median, or its ratio to the baseline's.
	Value   float64 `json:"value"`
	Outcome Outcome `json:"outcome"`
}

// Judge holds the medians against goals.
func (s *Scenario) Judge(goals []Goal) {
	for _, g := range goals {
		v := Verdict{Goal: g, Outcome: Unmeasured}
		if value, ok := s.value(g); ok {
			v.Value, v.Outcome = value, Misses
			if g.AtMost && value <= g.Bound || !g.AtMost && value >= g.Bound {
				v.Outcome = Holds
			}
		}
		s.Verdicts = append(s.Verdicts, v)
	}
}

func (s *Scenario) value(g Goal) (float64, bool) {
	f, baseline := s.figure(g.Figure), s.figure(g.Baseline)
	switch {
	case f == nil:
		return 0, false
	case !g.relative():
		return f.Median, true
	case baseline == nil || baseline.Median == 0:
		return 0, false
	}
	return f.Median / baseline.Median, true
}

func (g Goal) relative() bool { return g.Baseline != Key{} }

func (g Goal) amount(value float64) string {
	if g.relative() {
		return number(value) + "×"
	}
	return number(value) + " " + g.Figure.Unit
}

// Claim words the goal, as in "fedrelay: throughput at least 2× NATS default".
func (g Goal) Claim() string {
	side := "least"
	if g.AtMost {
		side = "most"
	}
	claim := fmt.Sprintf("%s: %s at %s %s", g.Figure.Subject, g.Figure.Name, side, g.amount(g.Bound))
	if g.relative() {
		claim += " " + g.Baseline.Subject
	}
	return claim
}

// Measured words the value.
func (v Verdict) Measured() string {
	if v.Outcome == Unmeasured {
		return "-"
	}
	return v.amount(v.Value)
}
