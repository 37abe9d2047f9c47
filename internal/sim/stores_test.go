package sim

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/fedrelay/fedrelay/relay/apiv1"
)

// eachFile calls visit with every file under dir, and its contents.
func eachFile(w *World, fs *vfs.MemFS, dir string, visit func(path string, data []byte)) {
	names, err := fs.List(dir)
	w.must(err)
	for _, name := range names {
		path := filepath.Join(dir, name)
		f, err := fs.Open(path)
		w.must(err)
		info, err := f.Stat()
		w.must(err)
		if info.IsDir() {
			eachFile(w, fs, path, visit)
		} else {
			data, err := io.ReadAll(f)
			w.must(err)
			visit(path, data)
		}
		w.must(f.Close())
	}
}

func TestNoMessageIsStoredOrLoggedInClear(t *testing.T) {
	const secret = "s3cr3t"
	Run(t, func(w *World) {
		a, b := pair(w, "", "[inbound]\nmailbox_max_messages = 2\nmax_message_bytes = 100")
		req := letters(b, secret+"-box", numbered(secret, 6)...)
		req.Messages[0].Payload = bytes.Repeat([]byte(secret), 100)
		for _, m := range req.Messages {
			m.Headers = map[string]string{secret: secret}
		}
		a.post(req)
		a.awaitFate(b, secret+"-box", secret+"5", "FAILED_RETRYABLE MAILBOX_FULL")
		_, err := b.Nack(context.Background(), &apiv1.NackRequest{Reject: true, Receipts: receiptsOf(b.lease(&apiv1.FetchRequest{Mailbox: "*"}))})
		w.must(err)
		time.Sleep(time.Second)
		for _, r := range []*Relay{a, b} {
			sawDomain := false
			for range 2 { // The log, and then the tables that it becomes.
				eachFile(w, r.Snapshot(), Dir, func(path string, data []byte) {
					same(w, "in clear in "+path, strings.Contains(path+string(data), secret), false)
					sawDomain = sawDomain || bytes.Contains(data, []byte(r.Domain))
				})
				r.Stop()
				r.Start()
			}
			same(w, "the search can find text", sawDomain, true)
			same(w, "in clear in status", strings.Contains(r.Status().String(), secret), false)
		}
		same(w, "in clear in the log", bytes.Contains(w.Log(), []byte(secret)), false)
	})
}

func TestStoresCloseWhenIdleAndStatusOpensNone(t *testing.T) {
	Run(t, func(w *World) {
		a, b := filled(w, "1", "2")
		leased := b.lease(&apiv1.FetchRequest{Mailbox: "box", MaxMessages: 1, Lease: durationpb.New(time.Hour)})
		same(w, "open in use", b.hasOpen(a), true)
		w.Within(2*time.Minute, "it closes", func() bool { return !b.hasOpen(a) })
		same(w, "inbox", b.Peer(a).GetInbox(), 2)
		same(w, "another mailbox", len(b.lease(&apiv1.FetchRequest{Mailbox: "other"})), 0)
		same(w, "open after status and an empty fetch", b.hasOpen(a), false)

		b.expect("box", "2") // The lease has outlived the closing.
		b.ack(leased)
		same(w, "inbox", b.Peer(a).GetInbox(), 0)
	})
}

func TestDamageQuarantinesOneStore(t *testing.T) {
	for name, damaged := range map[string]func(name string, data []byte) bool{
		"options":  func(name string, _ []byte) bool { return strings.HasPrefix(name, "OPTIONS") },
		"manifest": func(name string, _ []byte) bool { return strings.HasPrefix(name, "MANIFEST") },
		"payload":  func(_ string, data []byte) bool { return len(data) > 8<<10 },
	} {
		t.Run(name, func(t *testing.T) {
			Run(t, func(w *World) {
				rs := w.Federation("", "a.example", "b.example", "c.example")
				a, b, c := rs[0], rs[1], rs[2]
				w.Start()
				req := letters(c, "box", "large")
				req.Messages[0].Payload = noise(12 << 10)
				a.post(req)
				a.awaitDrained(c)
				c.Stop()
				c.Start() // That turns the log into a table.
				c.Stop()
				eachFile(w, c.Disk(), Dir+"/data/peers/a.example", func(path string, data []byte) {
					if damaged(filepath.Base(path), data) {
						clear(data[len(data)/4 : len(data)/2])
						w.must(c.Host().WriteFile(path, data, 0o600))
					}
				})
				c.Start()

				b.send(c, "box", "healthy")
				c.expect("box", "healthy")
				same(w, "state", c.Peer(a).GetState(), "quarantined")
				same(w, "incidents", len(c.Incidents("corruption", "peers/a.example")), 1)
				_, err := c.Send(context.Background(), letters(a, "box", "refused"))
				same(w, fmt.Sprint(err), spell(err), "QUARANTINED true [a.example] -")
				a.send(c, "box", "kept")
				a.awaitFate(c, "box", "kept", "FAILED_RETRYABLE QUARANTINED")
			})
		})
	}
}

func TestWrongMasterKeyIsNotCalledCorruption(t *testing.T) {
	Run(t, func(w *World) {
		a, b := pair(w, "", "")
		a.Stop()
		other, err := b.Host().ReadFile(Dir + "/keys/master.key")
		w.must(err)
		a.SetFile("keys/master.key", string(other))
		mentions(w, []string{fmt.Sprint(a.TryStart())}, "wrong master key")
	})
}

func TestDeadPeersStoreStaysClosed(t *testing.T) {
	Run(t, func(w *World) {
		a, b := pair(w, "[retry]\ninitial = '2m'\n[breaker]\nfailures = 1", "")
		b.Stop()
		a.send(b, "box", "waits")
		w.Eventually("the store closes", func() bool { return !a.hasOpen(b) })
		w.Eventually("more failures", func() bool {
			same(w, "open", a.hasOpen(b), false)
			return a.Peer(b).GetFailures() == 3
		})
		time.Sleep(time.Second)
		a.Kill()
		a.Start()
		same(w, "failures after a power cut", a.Peer(b).GetFailures(), 3)
	})
}

func TestDrainedBacklogGivesItsDiskBack(t *testing.T) {
	Run(t, func(w *World) {
		a, b := pair(w, "", "")
		for _, id := range numbered("m", 12) {
			req := letters(b, "box", id)
			req.Messages[0].Payload = make([]byte, 1<<20)
			a.post(req)
		}
		a.awaitDrained(b)
		b.Stop()
		b.Start() // That turns the log into tables.
		same(w, "the backlog is on disk", b.Peer(a).GetDiskBytes() > 12<<20, true)
		b.expect("box", numbered("m", 12)...)
		w.Within(10*time.Second, "the disk is given back", func() bool { return b.Peer(a).GetDiskBytes() < 1<<20 })
	})
}

func (r *Relay) hasOpen(peer *Relay) bool {
	lock, err := r.Disk().Lock(Dir + "/data/peers/" + peer.Domain + "/LOCK")
	if err == nil {
		r.world.must(lock.Close())
	}
	return err != nil
}
