package report

import (
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/dustin/go-humanize"
)

// number shows three significant digits, or all before the point.
func number(v float64) string {
	if v >= 100 {
		return humanize.Comma(int64(math.Round(v)))
	}
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(v, 'g', 3, 64), 64)
	return strconv.FormatFloat(rounded, 'f', -1, 64)
}

// Show words a value of the metric.
func (m Metric) Show(value float64) string { return m.Name + " " + number(value) + " " + m.Unit }

func (m Metric) label() string { return m.Name + " (" + m.Unit + ")" }

func (s *Scenario) subjects() []string {
	return distinct(s.Figures, func(f *Figure) string { return f.Subject })
}

// Grid lays out the medians, with a row for each metric below a row of subjects.
func (s *Scenario) Grid() [][]string {
	subjects := s.subjects()
	grid := [][]string{append([]string{""}, subjects...)}
	for _, metric := range distinct(s.Figures, func(f *Figure) Metric { return f.Metric }) {
		row := []string{metric.label()}
		for _, subject := range subjects {
			row = append(row, s.figure(Key{subject, metric}).cell())
		}
		grid = append(grid, row)
	}
	return grid
}

func (f *Figure) cell() string {
	switch {
	case f == nil:
		return ""
	case f.Ratio == 0:
		return number(f.Median)
	}
	return number(f.Median) + " (" + number(f.Ratio) + "×)"
}

// Legend explains a grid.
func (*Report) Legend() string {
	return "Figures are medians. A ratio in brackets is the first column over that one."
}

// WriteTable writes the report for a terminal.
func (r *Report) WriteTable(w io.Writer) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintf(table, "%s\n%s\n%s\n", r.Machine, r.Settings, r.Legend())
	for _, s := range r.Scenarios {
		fmt.Fprintf(table, "\n%s: %s\n", s.Name, s.Title)
		if s.Error != "" {
			fmt.Fprintf(table, "  FAILED: %s\n", s.Error)
			continue
		}
		for _, row := range s.Grid() {
			fmt.Fprintf(table, "  %s\n", strings.Join(row, "\t"))
		}
		if len(s.Verdicts) > 0 {
			fmt.Fprintln(table) // The verdicts have columns of their own.
		}
		for _, v := range s.Verdicts {
			fmt.Fprintf(table, "  %s\t%s\t%s\t%s\n", v.Level, v.Claim(), v.Measured(), v.Outcome)
		}
	}
	for _, note := range r.LeftOut {
		fmt.Fprintf(table, "\nLeft out, as %s\n", note)
	}
	return table.Flush()
}
