package models

import (
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var deep = flag.Bool("deep", false, "search within wider bounds, which takes minutes")

type model struct {
	file string
	// mustEnd makes an endless run an error too, which doubles the search.
	mustEnd bool
}

// Each flaw is a macro that breaks one rule of its model, with a part of the
// assertion that must catch it.

func TestMessagesModel(t *testing.T) {
	verify(t, model{file: "messages.pml", mustEnd: true}, map[string]string{
		"ACK_BEFORE_SYNC":   "delivered",
		"NO_CURSOR":         "inbox.mailbox<",
		"REFUSAL_FORGOTTEN": "delivered",
		"REUSED_EPOCH":      "inbox.mailbox<",
		"NO_TAGS":           "delivered",
	})
}

func TestDeletionModel(t *testing.T) {
	verify(t, model{file: "deletion.pml"}, map[string]string{
		"VALUE_BEATS_TOMBSTONE": "buried",
		"ANSWER_BEFORE_LEDGER":  "buried",
		"NO_LEDGER_REPLAY":      "buried",
		"NO_RECOVERY":           "store[i].entry",
	})
}

func TestUpgradeModel(t *testing.T) {
	verify(t, model{file: "upgrade.pml", mustEnd: true}, map[string]string{
		"NO_WITHDRAWAL":                  "newTable[i]",
		"WITHDRAWAL_KEEPS_TABLES":        "newTable[i]",
		"NO_DUAL_WRITE":                  "newTable[i]",
		"CHECKPOINT_FIRST":               "newTable[i]",
		"STAGE_READ_OUTSIDE_TRANSACTION": "newTable[i]",
		"CONTRACT_UNFENCED":              "needsNew||",
		"IRREVERSIBLE_UNFENCED":          "needsNew||",
		"CONTRACT_UNASKED":               "finalized||",
	})
}

func verify(t *testing.T, m model, flaws map[string]string) {
	for _, tool := range []string{"spin", "gcc"} {
		if _, err := exec.LookPath(tool); err != nil {
			t.Skipf("%s is missing; on Debian or Ubuntu, run: apt-get install spin gcc libc6-dev", tool)
		}
	}
	t.Parallel()
	t.Run("holds", func(t *testing.T) {
		var macros []string
		if *deep {
			macros = append(macros, "-DDEEP")
		}
		// A search that was cut short also counts no errors.
		report := m.search(t, macros...)
		if !strings.Contains(report, "errors: 0") || strings.Contains(report, "too small") || strings.Contains(report, "not completed") {
			t.Fatal(report)
		}
		t.Log(regexp.MustCompile(`\S+ states, stored`).FindString(report))
	})
	for flaw, assertion := range flaws {
		t.Run("rejects "+flaw, func(t *testing.T) {
			report := m.search(t, "-D"+flaw)
			if violated := regexp.MustCompile(`assertion violated.*`).FindString(report); !strings.Contains(violated, assertion) {
				t.Fatalf("no assertion about %s was violated:\n%s", assertion, report)
			}
		})
	}
}

// search returns what spin reports of the model, with some macros defined.
func (m model) search(t *testing.T, macros ...string) (report string) {
	t.Helper()
	text, err := os.ReadFile(m.file) // Reading it here tells go test's cache of it.
	if err != nil {
		t.Fatal(err)
	}
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, m.file), text, 0o600); err != nil {
		t.Fatal(err)
	}
	mode, pan := "-DSAFETY", []string{"./pan", "-n", "-m1000", "-w21"}
	if m.mustEnd {
		mode, pan = "-DNP", append(pan, "-l")
	}
	for _, command := range [][]string{
		slices.Concat([]string{"spin"}, macros, []string{"-a", m.file}),
		{"gcc", "-w", mode, "-DNOFAIR", "-DNOREDUCE", "-o", "pan", "pan.c"},
		pan,
	} {
		cmd := exec.CommandContext(t.Context(), command[0], command[1:]...)
		cmd.Dir = dir
		out, err := cmd.CombinedOutput()
		if report = string(out); err != nil {
			t.Fatalf("%v: %v\n%s", command, err, report)
		}
	}
	return report
}
