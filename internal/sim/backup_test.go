package sim

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/fedrelay/fedrelay/internal/host"
	"github.com/fedrelay/fedrelay/internal/node"
	"github.com/fedrelay/fedrelay/relay/apiv1"
)

func (r *Relay) backUp() []byte {
	r.world.T.Helper()
	var file bytes.Buffer
	if !r.Running() {
		r.world.must(r.Exec(func(h host.Host) error { return node.Backup(context.Background(), h, Dir, &file, r.Options.Log) }))
		return file.Bytes()
	}
	stream, err := r.Backup(context.Background(), &apiv1.BackupRequest{})
	for r.world.must(err); ; {
		res, err := stream.Receive()
		if errors.Is(err, io.EOF) {
			r.world.must(stream.Close())
			return file.Bytes()
		}
		r.world.must(err)
		file.Write(res.GetData())
	}
}

func sourceOf(file []byte) node.Source {
	return node.Source{Open: func(string) (io.Reader, error) { return bytes.NewReader(file), nil }}
}

func (r *Relay) restore(source node.Source, force bool) (*node.Restored, error) {
	return node.Restore(context.Background(), r.Host(), Dir, source, force, r.Options.Log)
}

func (r *Relay) mustRestore(file []byte) *node.Restored {
	r.world.T.Helper()
	restored, err := r.restore(sourceOf(file), true)
	r.world.must(err)
	return restored
}

func (r *Relay) readFile(name string) string {
	text, err := r.Host().ReadFile(Dir + "/" + name)
	r.world.must(err)
	return string(text)
}

func TestBackupAndMasterKeyBringARelayBackAnywhere(t *testing.T) {
	for _, running := range []bool{true, false} {
		t.Run(fmt.Sprint("running ", running), func(t *testing.T) {
			Run(t, func(w *World) {
				a, b := duo(w)
				terms{writers: relays(a, b)}.share()
				w.Start()
				a.write(putOf("s3cr3t", "s3cr3t"), putOf("doomed", "1"))
				b.send(a, "s3cr3t", "s3cr3t")
				b.awaitDrained(a)
				converge(a, b)
				w.Isolate(a)
				a.send(b, "box", "queued")
				if !running {
					a.Stop()
				}
				file, master := a.backUp(), a.readFile("keys/master.key")
				for _, secret := range []string{"s3cr3t", strings.TrimSpace(master), strings.TrimSpace(a.readFile("keys/admin.token"))} {
					same(w, "in clear in the backup", bytes.Contains(file, []byte(secret)), false)
				}
				a.Stop()
				b.write(deleteOf("doomed"))

				a = w.NewMachine(a.Domain, vfs.NewCrashableMem())
				w.must(a.Host().WriteFile("/usb.key", []byte(master), 0o600))
				source := sourceOf(file)
				source.MasterKey = "/usb.key"
				contents, err := node.Verify(context.Background(), a.Host(), Dir, source, "/tmp/drill", a.Options.Log)
				w.must(err)
				same(w, "contents", *contents, node.Contents{
					Domain: a.Domain, Created: contents.Created, Peers: 1, Collections: 1, Queued: 1, Inbox: 1, Records: 2,
				})
				_, err = a.restore(source, false)
				w.must(err)

				a.Start()
				same(w, "before any member is in reach", a.shows("doomed"), "RECOVERING")
				w.Net.Heal()
				a.awaitReady()
				same(w, "deleted since", a.shows("doomed"), "DELETED")
				same(w, "kept", a.shows("s3cr3t"), "s3cr3t@1")
				a.expect("s3cr3t", "s3cr3t")
				b.expect("box", "queued")
			})
		})
	}
}

func TestRestoreMergesTheLedgers(t *testing.T) {
	Run(t, func(w *World) {
		a := alone(w, "tombstone-wins", "")
		a.write(putOf("x", "1"), putOf("y", "1"), putOf("z", "1"))
		oldest := a.backUp()
		a.write(deleteOf("x"))
		middle := a.backUp()
		a.Stop()
		a.Remove("data", "ledger")
		a.mustRestore(oldest)
		a.Start()
		a.write(deleteOf("y")) // Now each ledger has a deletion that the other lacks.

		for _, file := range [][]byte{middle, oldest} {
			a.Stop()
			a.mustRestore(file)
			a.Start()
			same(w, "x, y and z", fmt.Sprintln(a.shows("x"), a.shows("y"), a.shows("z")), "DELETED DELETED 1@1\n")
		}
	})
}

func TestRestoreKeepsDeletionsThatOnlyTheOldDataHas(t *testing.T) {
	const ledger = "ledger/collections/" + notes
	for name, spoil := range map[string]func(w *World, a *Relay, old *vfs.MemFS, file []byte){
		"missing": func(_ *World, a *Relay, _ *vfs.MemFS, _ []byte) { a.Remove(ledger) },
		"older":   func(_ *World, a *Relay, old *vfs.MemFS, _ []byte) { a.PutBack(old, "ledger") },
		"damaged": func(w *World, a *Relay, _ *vfs.MemFS, file []byte) {
			eachFile(w, a.Disk(), Dir+"/"+ledger, func(path string, data []byte) {
				if strings.HasPrefix(filepath.Base(path), "MANIFEST") {
					w.must(a.Host().WriteFile(path, data[len(data)/2:], 0o600))
				}
			})
			_, restoreErr := a.restore(sourceOf(file), true)
			_, rebuildErr := node.RebuildLedger(context.Background(), a.Host(), Dir, a.Options.Log)
			for _, err := range []error{restoreErr, rebuildErr} {
				mentions(w, []string{fmt.Sprint(err)}, "fedrelay store repair "+ledger)
			}
			a.Remove(ledger)
		},
	} {
		t.Run(name, func(t *testing.T) {
			Run(t, func(w *World) {
				a := alone(w, "tombstone-wins", "")
				a.write(putOf("x", "1"))
				file, old := a.backUp(), a.Snapshot()
				a.write(deleteOf("x"))
				a.Stop()
				spoil(w, a, old, file)
				a.mustRestore(file)
				a.Start()
				same(w, "x", a.shows("x"), "DELETED")
			})
		})
	}
}

func TestRestoreIntoANewDirectoryLeavesOtherDataAlone(t *testing.T) {
	Run(t, func(w *World) {
		a := w.NewRelay("a.example")
		a.SetFile("relay.toml", "domain = 'a.example'\n[paths]\ndata = '/relay/data'\nledger = '/relay/ledger'")
		source := sourceOf(a.backUp())
		source.MasterKey = Dir + "/keys/master.key"
		_, err := node.Restore(context.Background(), a.Host(), "/drill", source, true, a.Options.Log)
		mentions(w, []string{fmt.Sprint(err)}, "/relay/data, outside /drill")
	})
}

func TestRestoreReplacesNoFileAndReadmitsNoPeer(t *testing.T) {
	Run(t, func(w *World) {
		a, b, c := trio(w)
		a.Start()
		file := a.backUp()
		a.Stop()
		a.SetPeer(b, "[queue]\nttl = '1h'")
		a.SetFile("keys/admin.token", "a-newer-token-than-the-backups")
		a.Remove("peers/"+c.Domain+".toml", "keys/identity.key")
		restored := a.mustRestore(file)
		same(w, "written and skipped", fmt.Sprint(restored.Written, restored.Skipped), "[/relay/keys/identity.key] [/relay/peers/c.example.toml]")
		same(w, "token", a.readFile("keys/admin.token"), "a-newer-token-than-the-backups")
		mentions(w, []string{a.readFile("peers/b.example.toml")}, "ttl")

		a.Remove("peers")
		a.mustRestore(file)
		a.Start()
		same(w, "peers, when their whole directory was lost", len(a.Status().GetPeers()), 2)
	})
}

func TestRefusedRestoreChangesNothing(t *testing.T) {
	type attempt struct {
		a, b   *Relay
		file   []byte
		source node.Source
		force  bool
	}
	for want, spoil := range map[string]func(*World, *attempt){
		"cut short":       func(_ *World, at *attempt) { at.source = sourceOf(at.file[:len(at.file)-1]) },
		"is damaged":      func(_ *World, at *attempt) { at.file[len(at.file)-1]++ },
		"a newer release": func(_ *World, at *attempt) { at.file[17]++ },
		"not a fedrelay":  func(_ *World, at *attempt) { at.file[0]++ },
		`of "b.example"`:  func(_ *World, at *attempt) { at.source = sourceOf(at.b.backUp()) },
		"another relay":   func(w *World, at *attempt) { at.source = sourceOf(w.NewRelay(at.a.Domain).backUp()) },
		"wrong master":    func(_ *World, at *attempt) { at.a.SetFile("keys/master.key", at.b.readFile("keys/master.key")) },
		"--master-key":    func(_ *World, at *attempt) { at.a.Remove("keys/master.key") },
		"--force":         func(_ *World, at *attempt) { at.force = false },
		"ledger rebuild":  func(_ *World, at *attempt) { at.a.Remove("ledger") },
		"not enough space": func(_ *World, at *attempt) {
			at.a.Disk().TestingSetDiskUsage(vfs.DiskUsage{AvailBytes: 1 << 20, TotalBytes: 1 << 30})
		},
		"already running": func(_ *World, at *attempt) {
			at.a.Start()
			time.Sleep(2 * time.Minute) // Until its stores have closed.
		},
	} {
		t.Run(want, func(t *testing.T) {
			Run(t, func(w *World) {
				a, b := pair(w, "", "")
				file := a.backUp()
				a.send(b, "box", "since")
				a.Stop()
				at := &attempt{a, b, file, sourceOf(file), true}
				spoil(w, at)
				files := func() map[string]string {
					all := map[string]string{}
					eachFile(w, a.Disk(), Dir, func(path string, data []byte) { all[path] = string(data) })
					return all
				}
				before := files()
				_, err := a.restore(at.source, at.force)
				mentions(w, []string{fmt.Sprint(err)}, want)
				same(w, "the disk is as it was", maps.Equal(before, files()), true)
			})
		})
	}
}

func TestBackupUnderLoadHoldsWholeWrites(t *testing.T) {
	Run(t, func(w *World) {
		a := alone(w, "tombstone-wins", "")
		a.putAll(numbered("key", 300), strings.Repeat(" ", 4000)) // Several chunks' worth.
		stream, err := a.Backup(context.Background(), &apiv1.BackupRequest{})
		w.must(err)
		var file []byte
		for round := 0; err == nil; round++ {
			a.putAll(numbered("key", 300), fmt.Sprint(round, strings.Repeat(" ", 4000)))
			var res *apiv1.BackupResponse
			res, err = stream.Receive()
			file = append(file, res.GetData()...)
		}
		w.must(stream.Close())
		a.Stop()
		a.mustRestore(file)
		a.Start()
		same(w, "records", a.replica().GetRecords(), 300)
		for _, key := range numbered("key", 300) {
			same(w, key+" is from the same write as the first", a.shows(key) == a.shows("key0"), true)
		}
	})
}

func TestRebuiltLedgerGuardsAsBefore(t *testing.T) {
	Run(t, func(w *World) {
		a := alone(w, "tombstone-wins", "")
		a.write(putOf("x", "1"))
		old := a.Snapshot()
		a.write(deleteOf("x"))
		a.Stop()
		a.Remove("ledger")
		names, err := node.RebuildLedger(context.Background(), a.Host(), Dir, a.Options.Log)
		w.must(err)
		same(w, "rebuilt", fmt.Sprint(names), "["+notes+"]")
		a.PutBack(old, "data")
		a.Start()
		same(w, "x", a.shows("x"), "DELETED")
	})
}
