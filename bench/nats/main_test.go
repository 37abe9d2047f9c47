package main

import (
	"bytes"
	"encoding/json"
	"os"
	"testing"

	"github.com/fedrelay/fedrelay/bench/internal/report"
)

// TestMain lets this binary play the servers.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && (os.Args[1] == "serve" || os.Args[1] == serverCommand) {
		main()
	}
	m.Run()
}

func TestEveryGoalGetsItsRatio(t *testing.T) {
	var out bytes.Buffer
	if status := run(t.Context(), []string{"--scale=0.001", "--runs=1", "--json", "--scratch", t.TempDir()}, &out, t.Output()); status != 0 {
		t.Fatalf("exit status %d", status)
	}
	var r report.Report
	if err := json.Unmarshal(out.Bytes(), &r); err != nil || len(r.Scenarios) != 5 {
		t.Fatalf("%d scenarios (%v)", len(r.Scenarios), err)
	}
	for _, s := range r.Scenarios {
		for _, v := range s.Verdicts {
			if v.Value <= 0 {
				t.Errorf("%s has no ratio for %s", s.Name, v.Claim())
			}
		}
	}
}
