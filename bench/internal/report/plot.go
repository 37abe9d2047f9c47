package report

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

// The area of a line plot inside its axes, in pixels.
const plotWidth, plotHeight = 380, 180

// colour returns the nth of Okabe and Ito's colours, which the colour-blind tell apart.
func colour(n int) string {
	palette := [...]string{"#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9"}
	return palette[n%len(palette)]
}

// plot is a line plot, in pixels from the top left of its area.
type plot struct {
	Title          string
	XTicks, YTicks []mark
	Lines          []line
	Legend         []line
}

type mark struct {
	At    float64
	Label string
}

type line struct{ Label, Colour, Points string }

// axis maps values to the range from 0 to 1.
type axis struct {
	place func(float64) float64
	ticks []float64
	label func(float64) string
}

// linear runs from zero to a round number at or above top.
func linear(top float64) axis {
	top = max(top, 1e-3)
	step := math.Pow(10, math.Floor(math.Log10(top/5)))
	for _, factor := range []float64{2, 2.5, 2} {
		if top/step > 5 {
			step *= factor
		}
	}
	steps := math.Ceil(top / step)
	a := axis{place: func(v float64) float64 { return v / (steps * step) }, label: number}
	for i := range int(steps) + 1 {
		a.ticks = append(a.ticks, float64(i)*step)
	}
	return a
}

// logarithmic spans whole powers of ten.
func logarithmic(bottom, top float64) axis {
	const least = 1e-3
	low := math.Floor(math.Log10(max(bottom, least)))
	high := max(math.Ceil(math.Log10(top)), low+1)
	a := axis{place: func(v float64) float64 { return (math.Log10(max(v, least)) - low) / (high - low) }, label: number}
	for power := low; power <= high; power++ {
		a.ticks = append(a.ticks, math.Pow(10, power))
	}
	return a
}

// percentiles gives each further nine the same room, which spreads out the tail.
func percentiles() axis {
	return axis{
		place: func(share float64) float64 { return -math.Log10(1-share) / 3 },
		ticks: []float64{0, 0.5, 0.9, 0.99, 0.999},
		label: func(share float64) string { return "p" + number(100*share) },
	}
}

func (s *Scenario) plots() (plots []plot) {
	if len(s.Throughput) > 0 {
		_, top := extent(s.Throughput)
		plots = append(plots, newPlot("Throughput (a second) by seconds from the start", s.Throughput, linear(top.X), linear(top.Y)))
	}
	if len(s.Latency) > 0 {
		bottom, top := extent(s.Latency)
		plots = append(plots, newPlot("Latency (ms) by percentile", s.Latency, percentiles(), logarithmic(bottom.Y, top.Y)))
	}
	return plots
}

func extent(curves []Curve) (bottom, top Point) {
	bottom = Point{math.Inf(1), math.Inf(1)}
	for _, c := range curves {
		for _, p := range c.Points {
			bottom, top = Point{min(bottom.X, p.X), min(bottom.Y, p.Y)}, Point{max(top.X, p.X), max(top.Y, p.Y)}
		}
	}
	return bottom, top
}

func newPlot(title string, curves []Curve, x, y axis) plot {
	across := func(v float64) float64 { return math.Round(x.place(v) * plotWidth) }
	down := func(v float64) float64 { return math.Round((1 - y.place(v)) * plotHeight) }
	p := plot{Title: title}
	for _, v := range x.ticks {
		p.XTicks = append(p.XTicks, mark{across(v), x.label(v)})
	}
	for _, v := range y.ticks {
		p.YTicks = append(p.YTicks, mark{down(v), y.label(v)})
	}
	labels := distinct(curves, func(c Curve) string { return c.Label })
	for i, label := range labels {
		p.Legend = append(p.Legend, line{Label: label, Colour: colour(i)})
	}
	for _, c := range curves {
		var points strings.Builder
		for _, point := range c.Points {
			fmt.Fprintf(&points, "%g,%g ", across(point.X), down(point.Y))
		}
		p.Lines = append(p.Lines, line{c.Label, colour(slices.Index(labels, c.Label)), points.String()})
	}
	return p
}
