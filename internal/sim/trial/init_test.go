package trial

import (
	"syscall"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/fedrelay/fedrelay/internal/host"
	"github.com/fedrelay/fedrelay/internal/node"
	"github.com/fedrelay/fedrelay/internal/sim"
)

// Whichever write goes wrong, init does not claim success. It is run again if
// it left no relay.toml, and the relay then keeps its key through a power cut.
func TestInitAtEveryWrite(t *testing.T) {
	initialise := func(h host.Host) error { return node.Init(h, sim.Dir, node.InitOptions{Domain: "a.example"}) }
	for _, m := range append(crashes(), ioError()) {
		t.Run(m.name, func(t *testing.T) {
			for at, struck := 0, true; struck && !t.Failed(); at++ {
				sim.RunSeed(t, uint64(at), func(w *sim.World) {
					r, writes := w.NewMachine("a.example", vfs.NewCrashableMem()), 0
					r.OnWrite = func(p *sim.Process, _ sim.Write) error {
						if writes++; writes == at+1 && m.fails {
							return syscall.EIO
						} else if writes == at+1 {
							p.Crash(m.crash)
						}
						return nil
					}
					err := r.Exec(initialise)
					if struck, r.OnWrite = writes > at, nil; (err != nil) != (struck && m.fails) {
						w.T.Fatalf("write %d of %d: init returned %v", at, writes, err)
					}
					if _, err := r.Disk().Stat(sim.Dir + "/relay.toml"); err != nil {
						if err := r.Exec(initialise); err != nil {
							w.T.Fatalf("after write %d: %v", at, err)
						}
					}
					r.Start()
					key := r.Status().GetKey()
					r.Kill()
					if err := r.TryStart(); err != nil || r.Status().GetKey() != key {
						w.T.Errorf("after write %d and a power cut, the relay is not the same: %v", at, err)
					}
				})
			}
		})
	}
}
