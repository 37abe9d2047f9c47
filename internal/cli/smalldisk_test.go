package cli_test

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
)

const (
	// smallDiskEnv makes the test the child, and names its mount point.
	smallDiskEnv = "FEDRELAY_TEST_SMALL_DISK"
	// unshareEnv is a command that runs another with leave to mount, in a namespace of its own.
	unshareEnv = "FEDRELAY_TEST_UNSHARE"
)

// smallDisk returns an empty file system of 64 MiB. That is in a child process,
// which runs the test again. In the parent it returns "" once the child has passed.
func smallDisk(t *testing.T) string {
	t.Helper()
	if dir := os.Getenv(smallDiskEnv); dir != "" {
		return dir
	}
	t.Parallel()
	self, err := os.Executable()
	must(t, err)
	dir, refusals := t.TempDir(), ""
	for _, unshare := range []string{os.Getenv(unshareEnv), "unshare --mount", "unshare --map-root-user --mount"} {
		if unshare == "" {
			continue
		}
		mounted := func(command ...string) ([]byte, error) {
			args := slices.Concat(strings.Fields(unshare), []string{"sh", "-c", `mount -t tmpfs -o size=64m tmpfs "$0" && exec "$@"`, dir}, command)
			cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
			cmd.Env = append(os.Environ(), smallDiskEnv+"="+dir)
			return cmd.CombinedOutput()
		}
		if out, err := mounted("true"); err != nil {
			refusals += fmt.Sprintf("\n%s: %v %s", unshare, err, out)
			continue
		}
		if out, err := mounted(self, "-test.v", "-test.run=^"+t.Name()+"$"); err != nil || !strings.Contains(string(out), "--- PASS") {
			t.Fatalf("the child ended with %v:\n%s", err, out)
		}
		return ""
	}
	t.Skipf("no file system can be mounted here; that takes Linux, and root or user namespaces:%s", refusals)
	return ""
}

// fillUp appends to a file until its disk takes no more.
func fillUp(t *testing.T, path string) {
	t.Helper()
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	must(t, err)
	if _, err := io.Copy(f, rand.Reader); !errors.Is(err, syscall.ENOSPC) {
		t.Fatal(err)
	}
	must(t, f.Close())
}

func TestARealDiskFillsAndDrains(t *testing.T) {
	disk := smallDisk(t)
	if disk == "" {
		return
	}
	a, b := pair(t)
	a.tune(t, fmt.Sprintf("storage.min_free = '16MiB'\npaths.data = %q\npaths.ledger = %q\n", disk+"/data", disk+"/ledger"))
	must(t, errors.Join(os.Mkdir(disk+"/data", 0o700), os.Mkdir(disk+"/ledger", 0o700), a.start()))
	send := func(text string) error {
		return a.try(t, strings.NewReader(text), io.Discard, "send", "b.example", "box", "--lines", "--retry-for", "0s")
	}
	refused := func(err error) {
		t.Helper()
		if !strings.Contains(fmt.Sprint(err), "DISK_FULL") {
			t.Fatalf("a send to a full disk: %v", err)
		}
	}
	// Its peer is down, so the relay fills the disk itself.
	var sent []string
	backlog := func() {
		t.Helper()
		for {
			line := fmt.Sprintln(len(sent), strings.Repeat(rand.Text(), 10_000))
			if err := send(line); err != nil {
				refused(err)
				return
			}
			sent = append(sent, line)
		}
	}
	// Nobody else gives any space back.
	drain := func() {
		t.Helper()
		must(t, b.start())
		sameText(t, b.run(t, "", "fetch", "box", "--lines", "--follow", "--max", fmt.Sprint(len(sent))), strings.Join(sent, ""))
		a.await(t, func(d depths) bool { return d.Queued == 0 })
		must(t, b.stop(syscall.SIGTERM))
		sent = []string{"room again\n"}
		must(t, eventually(func() error { return send(sent[0]) }))
	}
	other := filepath.Join(disk, "another program's")

	backlog()
	drain()

	backlog()
	fillUp(t, other)
	backlog()
	must(t, a.stop(syscall.SIGKILL))
	fillUp(t, other)
	must(t, a.start())
	// Starting and compacting remove old logs, which may rightly make room for a while.
	must(t, eventually(func() error {
		if backlog(); !strings.Contains(a.run(t, "", "status"), "storage.min_free") {
			return errors.New("status does not name the cause")
		}
		return nil
	}))
	drain()

	// With no reserve it cannot start. It says so, and loses nothing by trying.
	must(t, errors.Join(a.stop(syscall.SIGKILL), os.RemoveAll(disk+"/data/reserve"), os.RemoveAll(disk+"/ledger/reserve")))
	fillUp(t, other)
	if out, err := a.command("serve").CombinedOutput(); err == nil || !strings.Contains(string(out), "no reserve is left") {
		t.Errorf("serve ended with %v:\n%s", err, out)
	}
	must(t, errors.Join(os.Remove(other), a.start()))
	drain()
}
