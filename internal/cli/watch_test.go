package cli_test

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
)

func TestWatchOutlastsARestart(t *testing.T) {
	a, _ := pair(t)
	must(t, a.start())
	var stdout, stderr buffer
	watch := a.command("status", "--watch", "--json", "--interval", "100ms")
	watch.Stdout, watch.Stderr = &stdout, &stderr
	must(t, watch.Start())
	defer func() { _ = watch.Process.Kill() }() // It has ended, unless the test failed.
	await := func(in *buffer, text string) {
		t.Helper()
		must(t, eventually(func() error {
			if !strings.Contains(in.String(), text) {
				return fmt.Errorf("no %s in: %s", text, in)
			}
			return nil
		}))
	}
	await(&stdout, `"queued":0`)
	must(t, a.stop(syscall.SIGKILL))
	await(&stderr, "gone away")
	must(t, a.start())
	a.run(t, "hello", "send", "b.example", "inbox")
	await(&stdout, `"queued":1`)

	must(t, watch.Process.Signal(os.Interrupt))
	must(t, watch.Wait())
	for line := range strings.Lines(stdout.String()) {
		if !json.Valid([]byte(line)) {
			t.Errorf("a line is not one object: %s", line)
		}
	}
}
