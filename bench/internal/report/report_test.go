package report

import (
	"encoding/xml"
	"strings"
	"testing"
)

func TestGoalsAreJudgedByMedians(t *testing.T) {
	speed := Metric{"speed", "a second"}
	ours, theirs, absent := Key{"ours", speed}, Key{"theirs", speed}, Key{"absent", speed}
	s := new(Scenario)
	for _, v := range []float64{900, 10, 30} {
		s.Add(ours, v)
	}
	s.Add(theirs, 5)
	s.Add(theirs, 15)
	for goal, want := range map[Goal]Outcome{
		{Figure: ours, Baseline: theirs, Bound: 3}:               Holds,
		{Figure: ours, Baseline: theirs, Bound: 3.1}:             Misses,
		{Figure: ours, Baseline: theirs, Bound: 2, AtMost: true}: Misses,
		{Figure: ours, Bound: 30, AtMost: true}:                  Holds,
		{Figure: ours, Bound: 31}:                                Misses,
		{Figure: ours, Baseline: absent, Bound: 1}:               Unmeasured,
		{Figure: absent, Bound: 1, AtMost: true}:                 Unmeasured,
	} {
		s.Verdicts = nil
		if s.Judge([]Goal{goal}); s.Verdicts[0].Outcome != want {
			t.Errorf("%s: %s, want %s", goal.Claim(), s.Verdicts[0].Outcome, want)
		}
	}
	if s.Compare("ours"); strings.Join(s.Grid()[1], "|") != "speed (a second)|30|10 (3×)" {
		t.Errorf("the grid is %q", s.Grid())
	}
}

func TestTextIsEscaped(t *testing.T) {
	const hostile = `"><script>&`
	key, curves := Key{hostile, Metric{hostile, hostile}}, []Curve{{hostile, []Point{{0, 0}, {0.5, 2}}}}
	s := &Scenario{Name: hostile, Title: hostile, Error: hostile, Throughput: curves, Latency: curves}
	s.Add(key, 1)
	s.Judge([]Goal{{Level: Must, Figure: key}})
	r := &Report{Machine: hostile, Settings: hostile, Scenarios: []*Scenario{s}}

	var page, plot strings.Builder
	if err := r.WriteHTML(&page); err != nil {
		t.Fatal(err)
	}
	if text := page.String(); strings.Contains(text, "<script") || strings.Contains(text, "NaN") || strings.Count(text, "<polyline") != 2 {
		t.Errorf("the page is:\n%s", text)
	}
	if err := r.WriteSVG(&plot); err != nil {
		t.Fatal(err)
	}
	var svg struct {
		Captions []string `xml:"g>text"`
	}
	if err := xml.Unmarshal([]byte(plot.String()), &svg); err != nil || len(svg.Captions) == 0 || svg.Captions[0] != hostile {
		t.Errorf("the plot reads back as %q (%v)", svg.Captions, err)
	}
}
