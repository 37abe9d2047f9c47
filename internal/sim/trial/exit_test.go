package trial

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs/errorfs"

	"github.com/fedrelay/fedrelay/internal/host"
	"github.com/fedrelay/fedrelay/internal/node"
	"github.com/fedrelay/fedrelay/internal/setup"
	"github.com/fedrelay/fedrelay/relay/apiv1"
	"github.com/fedrelay/fedrelay/relay/client"
)

// doomedDirEnv makes the test the child, and names its relay's directory.
const doomedDirEnv = "FEDRELAY_TEST_DOOMED_DIR"

// The simulation only freezes a relay whose sync fails. This is the real thing:
// a process on a real disk, which must exit without answering the call.
func TestFailedSyncEndsTheProcess(t *testing.T) {
	const goodSends = 5
	if dir := os.Getenv(doomedDirEnv); dir != "" {
		var failing atomic.Bool
		h := host.System()
		h.FS = errorfs.Wrap(h.FS, errorfs.InjectorFunc(func(op errorfs.Op) error {
			if failing.Load() && strings.Contains(op.Path, "b.example") && (op.Kind == errorfs.OpFileSync || op.Kind == errorfs.OpFileSyncData) {
				return syscall.EIO
			}
			return nil
		}))
		relay := openReal(t, h, dir)
		for i := range goodSends + 1 {
			failing.Store(i == goodSends)
			_, err := relay.Send(context.Background(), &apiv1.SendRequest{
				To: []string{"b.example"}, Mailbox: "box", Messages: []*apiv1.Message{{Id: fmt.Sprint(i)}},
			})
			fmt.Println(i, err)
		}
		return
	}

	h, dir := host.System(), t.TempDir()
	if err := node.Init(h, dir, node.InitOptions{Domain: "a.example", Listen: "127.0.0.1:0", Advertise: []string{"none"}}); err != nil {
		t.Fatal(err)
	}
	if err := h.WriteFile(dir+"/peers/b.example.toml", []byte("domain = 'b.example'\nkeys = []\n"), setup.FileMode); err != nil {
		t.Fatal(err)
	}
	var stderr bytes.Buffer
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env, child.Stderr = append(os.Environ(), doomedDirEnv+"="+dir), &stderr
	answers, err := child.Output()
	if child.ProcessState.ExitCode() != 1 || !strings.Contains(stderr.String(), "peers/b.example: "+syscall.EIO.Error()) {
		t.Fatalf("the child ended with %v, and does not name the store and the error:\n%s%s", err, answers, &stderr)
	}

	relay, answered := openReal(t, h, dir), 0
	for lines := bufio.NewScanner(bytes.NewReader(answers)); lines.Scan(); answered++ {
		id, _, _ := strings.Cut(lines.Text(), " ")
		if _, err := relay.Trace(context.Background(), &apiv1.TraceRequest{To: "b.example", Mailbox: "box", Id: id}); err != nil {
			t.Errorf("after the answer %q: %v", lines.Text(), err)
		}
	}
	if answered != goodSends {
		t.Errorf("%d sends were answered, and %d were synced:\n%s", answered, goodSends, answers)
	}
}

func openReal(t *testing.T, h host.Host, dir string) *client.Client {
	t.Helper()
	h.Listen = nil
	n, err := node.Open(h, dir, node.Options{Log: slog.New(slog.DiscardHandler)})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := n.Close(); err != nil {
			t.Error(err)
		}
	})
	return client.New(n.Transport())
}
