package report

import (
	"math"
	"slices"
)

// The summary's layout, in pixels.
const (
	panelWidth  = 480
	panelHeader = 44
	panelGap    = 18
	barPitch    = 22
	longestBar  = 240
)

// summary has a panel of bars for each metric that a goal is about, two to a row.
type summary struct {
	Caption string
	Height  int
	Panels  []panel
}

type panel struct {
	X, Y          int
	Title, Metric string
	Bars          []bar
}

type bar struct {
	Y                      int
	Length                 float64
	Subject, Value, Colour string
}

func (r *Report) summary() summary {
	sum := summary{Caption: r.Machine + ". " + r.Settings}
	top := 0
	for _, s := range r.Scenarios {
		for _, metric := range distinct(s.Verdicts, func(v Verdict) Metric { return v.Figure.Metric }) {
			p := s.panel(metric)
			if len(p.Bars) == 0 {
				continue
			}
			if p.X = len(sum.Panels) % 2 * panelWidth; p.X == 0 {
				top = sum.Height
			}
			p.Y = top
			sum.Panels = append(sum.Panels, p)
			sum.Height = max(sum.Height, top+panelHeader+len(p.Bars)*barPitch+panelGap)
		}
	}
	sum.Height += panelHeader // for the caption
	return sum
}

func (s *Scenario) panel(metric Metric) panel {
	p := panel{Title: s.Title, Metric: metric.label()}
	figures := slices.DeleteFunc(slices.Clone(s.Figures), func(f *Figure) bool { return f.Metric != metric })
	longest := math.SmallestNonzeroFloat64
	for _, f := range figures {
		longest = max(longest, f.Median)
	}
	for i, f := range figures {
		p.Bars = append(p.Bars, bar{
			Y: panelHeader + i*barPitch, Length: math.Ceil(f.Median / longest * longestBar),
			Subject: f.Subject, Value: number(f.Median), Colour: colour(i),
		})
	}
	return p
}
