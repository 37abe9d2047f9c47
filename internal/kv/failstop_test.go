package kv

import (
	"crypto/rand"
	"log/slog"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"

	"github.com/fedrelay/fedrelay/internal/host"
	"github.com/fedrelay/fedrelay/internal/incident"
	"github.com/fedrelay/fedrelay/internal/keys"
)

// Pebble panics if it cannot start a new log. That must reach Host.Fatal, and
// not the caller, who may be an HTTP server that recovers.
func TestFailureToStartALogIsFatal(t *testing.T) {
	var failing atomic.Bool
	disk := errorfs.Wrap(vfs.NewMem(), errorfs.InjectorFunc(func(op errorfs.Op) error {
		if failing.Load() && (op.Kind == errorfs.OpCreate || op.Kind == errorfs.OpReuseForWrite) && strings.HasSuffix(op.Path, ".log") {
			return syscall.ENOSPC
		}
		return nil
	}))
	fatal, escaped := make(chan error), make(chan any)
	h := host.Host{Now: time.Now, Rand: rand.Reader, FS: disk, Fatal: func(err error) {
		fatal <- err
		select {} // Like a process that has exited, the engine is never closed.
	}}
	log := slog.New(slog.DiscardHandler)
	s := storeOf(t, NewEngine(Config{
		Host: h, Ring: keys.NewRing(keys.Key{}, h.Rand), Incidents: incident.NewLog(h.Now, log), Log: log, Data: "/data", Ledger: "/ledger",
	}), "a")
	succeed(t, s.Update(setting("first")))

	failing.Store(true)
	go func() {
		defer func() { escaped <- recover() }()
		_ = s.Update(func(tx *Tx) error {
			tx.Set([]byte("too large for the first memtable"), make([]byte, 1<<20))
			return nil
		})
	}()
	select {
	case err := <-fatal:
		if !strings.Contains(err.Error(), syscall.ENOSPC.Error()) {
			t.Errorf("the cause is not in %q", err)
		}
	case cause := <-escaped:
		t.Errorf("the write came back to its caller, with the panic %v", cause)
	}
}
