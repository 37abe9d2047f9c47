package sim

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/fedrelay/fedrelay/internal/incident"
	"github.com/fedrelay/fedrelay/internal/keys"
	"github.com/fedrelay/fedrelay/internal/kv"
	"github.com/fedrelay/fedrelay/internal/kv/localstore"
	"github.com/fedrelay/fedrelay/internal/kv/peerstore"
	"github.com/fedrelay/fedrelay/internal/kv/recordstore"
	"github.com/fedrelay/fedrelay/relay/apiv1"
	"github.com/fedrelay/fedrelay/relay/client"
)

const (
	ofB         = "peers/b.example"
	ofNotes     = "collections/" + notes
	notesLedger = "ledger/" + ofNotes
)

// stocked returns two relays, stopped, of which a has some of every sort of row.
func stocked(w *World) (a, b *Relay) {
	a, b = duo(w)
	terms{writers: relays(a, b), more: "owned = true"}.share()
	w.Start()
	for _, id := range []string{"acked", "rejected", "in0", "in1"} {
		b.send(a, "box", id)
	}
	b.awaitDrained(a)
	a.expectFirst("acked")
	rejected := a.lease(&apiv1.FetchRequest{Mailbox: "box", MaxMessages: 1})
	w.must(failure(a.Nack(context.Background(), &apiv1.NackRequest{Reject: true, Receipts: receiptsOf(rejected)})))
	a.write(putOf("a.example/kept", "first value"), putOf("a.example/gone", "v"))
	a.write(putOf("a.example/kept", "v"), deleteOf("a.example/gone"))
	b.write(putOf("b.example/theirs", "v"))
	converge(a, b)
	b.Stop()
	for _, id := range []string{"purged", "out0", "out1"} {
		if a.send(b, "box", id); id == "purged" {
			w.must(failure(a.PurgeQueue(context.Background(), &apiv1.PurgeQueueRequest{OperationId: "purge", Domain: b.Domain})))
		}
	}
	a.Stop()
	return a, b
}

func (r *Relay) expectFirst(id string) {
	first := r.lease(&apiv1.FetchRequest{Mailbox: "box", MaxMessages: 1})
	same(r.world, "the first message", fmt.Sprint(idsOf(first)), "["+id+"]")
	r.ack(first)
}

// tamper changes a store of a stopped relay, as only a bug or its keys could.
func (r *Relay) tamper(subject string, change func(*kv.Tx)) {
	h, log := r.Host(), slog.New(slog.DiscardHandler)
	ring, err := keys.LoadRing(h, Dir+"/keys/master.key", Dir+"/keys/keyring")
	r.world.must(err)
	e := kv.NewEngine(kv.Config{Host: h, Ring: ring, Incidents: incident.NewLog(h.Now, log), Log: log, Data: Dir + "/data", Ledger: Dir + "/ledger"})
	s, err := e.Store(subject, StoreDir(subject), map[string]*kv.Schema{
		ofB: peerstore.Schema, ofNotes: recordstore.Schema, notesLedger: recordstore.LedgerSchema,
		"local": localstore.Schema, "ledger/decisions": localstore.DecisionsSchema,
	}[subject])
	r.world.must(err)
	r.world.must(errors.Join(s.Update(func(tx *kv.Tx) error { change(tx); return nil }), e.Close()))
}

// A plant puts one kind of damage in a store.
type plant func(r *Relay, subject string)

// atFirst is a plant at the first row of a table.
func atFirst(table string, change func(tx *kv.Tx, key []byte)) plant {
	return func(r *Relay, subject string) {
		r.tamper(subject, func(tx *kv.Tx) {
			for key := range tx.Keys(kv.Key(table), kv.PrefixEnd(kv.Key(table))) {
				change(tx, bytes.Clone(key))
				return
			}
			r.world.T.Fatalf("%s has nothing in its table %q", subject, table)
		})
	}
}

func without(table string) plant { return atFirst(table, (*kv.Tx).Delete) }

func garbled(table string) plant {
	return atFirst(table, func(tx *kv.Tx, key []byte) { tx.Set(key, []byte{0xff}) })
}

// doubled copies a row to a key that no counter has reached.
func doubled(table string) plant {
	return atFirst(table, func(tx *kv.Tx, key []byte) {
		value, _ := tx.Get(key)
		key[len(key)-2]++
		tx.Set(key, value)
	})
}

// altered changes the last byte of a row, and seals it properly.
func altered(table string) plant {
	return atFirst(table, func(tx *kv.Tx, key []byte) {
		value, _ := tx.Get(key)
		value[len(value)-1] ^= 2
		tx.Set(key, value)
	})
}

// raw writes past the engine.
func raw(key string) plant {
	return func(r *Relay, subject string) {
		db, err := pebble.Open(StoreDir(subject), &pebble.Options{FS: r.Disk(), Logger: quiet{pebble.DefaultLogger}})
		r.world.must(err)
		r.world.must(errors.Join(db.Set([]byte(key), bytes.Repeat([]byte{1}, 50), pebble.Sync), db.Close()))
	}
}

type quiet struct{ pebble.Logger }

func (quiet) Infof(string, ...any) {}

// newestFile returns the last of a store's files that has part in its name.
func (r *Relay) newestFile(subject, part string) (newest File) {
	for _, f := range r.Files(subject) {
		if strings.Contains(f.Path, part) {
			newest = f
		}
	}
	return newest
}

// flipped flips a bit, so many hundredths of the way into a file.
func flipped(part string, percent int64) plant {
	return func(r *Relay, subject string) {
		if part == ".sst" {
			r.requireSound() // That turns the log into a table.
		}
		f := r.newestFile(subject, part)
		r.FlipBit(f.Path, 8*(f.Size*percent/100))
	}
}

func cutShort(part string) plant {
	return func(r *Relay, subject string) {
		f := r.newestFile(subject, part)
		data, err := r.Host().ReadFile(f.Path)
		r.world.must(err)
		r.world.must(r.Host().WriteFile(f.Path, data[:len(data)/2], 0o600))
	}
}

func (r *Relay) requireSound() {
	r.world.T.Helper()
	unsound, err := r.Unsound()
	r.world.must(err)
	same(r.world, "what is unsound", fmt.Sprint(unsound), "[]")
}

func (r *Relay) repair(subject string) *apiv1.StoreRepair {
	r.world.T.Helper()
	repair, err := r.Repair(subject)
	r.world.must(err)
	return repair
}

func tally(repair *apiv1.StoreRepair, what string) string {
	for _, s := range repair.GetSalvaged() {
		if s.GetWhat() == what {
			return fmt.Sprintf("%d kept, %d lost", s.GetKept(), s.GetLost())
		}
	}
	return "none"
}

func TestEachKindOfDamageIsFoundAndRepaired(t *testing.T) {
	var disks [2]*vfs.MemFS
	Run(t, func(w *World) {
		a, b := stocked(w)
		for i, r := range relays(a, b) {
			disks[i] = r.Disk().CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: 100, RNG: r.spawn().rand})
		}
		a.requireSound()
	})
	for i, c := range []struct {
		subject string
		plant   plant
		finding string
	}{
		{ofB, flipped(".sst", 20), "checksum mismatch"},
		{ofB, flipped(".log", 60), "cannot be read"},
		{ofB, flipped("MANIFEST", 90), "cannot be read"},
		{ofB, cutShort(".log"), "when the store closed"},
		{ofB, cutShort("MANIFEST"), "when the store closed"},
		{ofB, cutShort(".sst"), "size"},
		{ofB, raw("ob12345678"), "does not verify"},
		{ofB, raw("zebra"), "no declared table"},
		{ofB, without("T"), "beyond their counter"},
		{ofB, without("ol"), "in no lane"},
		{ofB, without("oh"), "counts 2 queued messages, and holds 1"},
		{ofB, without("ob"), "lacks its body"},
		{ofB, without("oi"), "ids of sent messages"},
		{ofB, without("ox"), "would never expire"},
		{ofB, garbled("ih"), "does not decode"},
		{ofB, doubled("ib"), "bodies of received runs"},
		{ofB, doubled("il"), "two lanes"},
		{ofB, without("ii"), "ids of received messages"},
		{ofB, without("D"), "counts 1 dead letters, and holds 0"},
		{ofB, without("B"), "lacks its body"},
		{ofB, without("C"), "a cursor or a refusal is missing"},
		{ofB, without("A"), "ages of cursors"},

		{ofNotes, flipped(".sst", 20), "checksum mismatch"},
		{ofNotes, cutShort(".log"), "when the store closed"},
		{ofNotes, without("f"), "keys in its index"},
		{ofNotes, doubled("f"), "not what its index has"},
		{ofNotes, altered("f"), "lacks its seal"},
		{ofNotes, without("k"), "not what its index has"},
		{ofNotes, altered("d"), "a digest is not"},
		{ofNotes, altered("u"), "bytes of one owner's records"},
		{ofNotes, without("s"), "counts 0 records, and holds 2"},
		{ofNotes, without("x"), "expiry table"},

		{notesLedger, cutShort(".log"), "when the store closed"},
		{notesLedger, without("t"), "lacks the deletion"},
		{notesLedger, doubled("t"), "does not hold its tombstone"},
		{ofNotes, func(r *Relay, _ string) { laterDeletion(r, notesLedger) }, "lacks a deletion that its ledger has"},

		{"local", flipped(".log", 50), "cannot be read"},
		{"local", without("O"), "does not agree"},
		{"local", garbled("u"), "does not decode"},
		{"ledger/decisions", flipped(".log", 30), "cannot be read"},
		{"ledger/decisions", garbled("d"), "does not decode"},
		{"ledger/marks", flipped(".log", 50), "cannot be read"},
		{"ledger/marks", garbled("m"), "holds no position"},
	} {
		t.Run(fmt.Sprint(i, " ", c.subject, " ", c.finding), func(t *testing.T) {
			Run(t, func(w *World) {
				a := w.NewMachine("a.example", disks[0].CrashClone(vfs.CrashCloneCfg{}))
				b := w.NewMachine("b.example", disks[1].CrashClone(vfs.CrashCloneCfg{}))
				c.plant(a, c.subject)
				if i%2 == 0 {
					a.Start()
				}
				unsound, err := a.Unsound()
				if w.must(err); len(unsound) != 1 || unsound[0].GetSubject() != c.subject || unsound[0].GetState() != "damaged" {
					t.Fatalf("the check finds %v", unsound)
				}
				mentions(w, unsound[0].GetFaults(), c.finding)
				if a.Running() {
					mentions(w, a.Incidents("corruption", c.subject), "fedrelay store repair "+c.subject)
				}
				repair := a.repair(c.subject)
				same(w, "files kept aside", len(a.Files(strings.TrimPrefix(strings.TrimPrefix(repair.GetAside(), Dir+"/"), "data/"))) > 0, true)
				a.requireSound()
				if !a.Running() {
					a.Start()
				}
				same(w, "announced after "+repair.String(), len(a.Incidents("rollback", c.subject)) > 0, repair.GetOutcome() == "lossy")
				requireServing(a, b)
			})
		})
	}
}

// laterDeletion raises the generation of the ledger's tombstone.
func laterDeletion(r *Relay, subject string) {
	atFirst("t", func(tx *kv.Tx, key []byte) {
		value, _ := tx.Get(key)
		f := tx.Fields(value)
		tx.Set(key, append(kv.Row{}.Bytes(f.Bytes()).Text(f.Text()).Uint(f.Uint()).Bool(f.Bool()).Uint(f.Uint()+1).Text(f.Text()).
			Bytes(make([]byte, len(f.Bytes()))), f.Rest()...))
	})(r, subject)
}

// requireServing holds a relay that was stocked to what no repair may break.
func requireServing(a, b *Relay) {
	w := a.world
	w.T.Helper()
	if shown := a.shows("a.example/gone"); shown != "DELETED" && shown != "RECOVERING" {
		w.T.Errorf("the deleted record shows as %s", shown)
	}
	if shown := a.shows("a.example/kept"); shown != "v@2" && shown != "RECOVERING" {
		w.T.Errorf("the record shows as %s", shown)
	}
	b.Start()
	awaitShown("a.example/kept", "v@2", a)
	awaitShown("b.example/theirs", "v@1", a)
	same(w, "the deleted record", a.shows("a.example/gone"), "DELETED")
	a.write(putOf("a.example/new", "v"))
	awaitShown("a.example/new", "v@1", b)
	for _, pair := range [][2]*Relay{{a, b}, {b, a}} {
		pair[0].send(pair[1], "box", "new")
		pair[0].awaitDrained(pair[1])
		got := idsOf(pair[1].lease(&apiv1.FetchRequest{Mailbox: "box"}))
		same(w, fmt.Sprint("the last of ", got), got[len(got)-1], "new")
		same(w, fmt.Sprint("purged, in ", got), slices.Contains(got, "purged"), false)
	}
	same(w, "corruption", strings.Contains(a.Status().String(), "corruption"), false)
}

func TestRepairCountsWhatIsLostAndNeverCallsItDelivered(t *testing.T) {
	Run(t, func(w *World) {
		a, b := stocked(w)
		without("ob")(a, ofB)
		without("ib")(a, ofB)
		a.Start()
		repair := a.repair(ofB)
		same(w, "queued", tally(repair, "queued messages"), "1 kept, 1 lost")
		same(w, "received", tally(repair, "received messages"), "1 kept, 1 lost")
		same(w, "dead", tally(repair, "dead letters"), "1 kept, 0 lost")
		mentions(w, a.Incidents("rollback", ofB), "queued messages lost: 1")
		_, err := a.Trace(context.Background(), &apiv1.TraceRequest{To: b.Domain, Mailbox: "box", Id: "out0"})
		same(w, "the lost message's trace", client.Reason(err), "NOT_FOUND")
		same(w, "duplicates of a lost and a kept one", a.post(letters(b, "box", "out0", "out1")).GetDuplicates(), 1)

		b.Start()
		b.expect("box", "out1", "out0")
		a.expect("box", "in1")
		w.Eventually("the sender is told", func() bool { return len(b.Incidents("rollback", "peers/a.example")) > 0 })
		mentions(w, b.Incidents("rollback", "peers/a.example"), "1 are in doubt")
	})
}

// A bad block in the newest table uncovers the rows that it had replaced.
func TestSalvagedOlderRowsBreakNoPromise(t *testing.T) {
	Run(t, func(w *World) {
		a, b := duo(w)
		terms{writers: relays(a)}.share()
		w.Start()
		a.write(putOf("gone", "v"))
		b.send(a, "box", "acked", "purged")
		b.awaitDrained(a)
		a.requireSound()
		a.write(deleteOf("gone"))
		a.expectFirst("acked")
		w.must(failure(a.PurgeQueue(context.Background(), &apiv1.PurgeQueueRequest{
			Domain: b.Domain, Filter: &apiv1.MessageFilter{Direction: apiv1.Direction_DIRECTION_INCOMING},
		})))
		a.Stop()
		for _, subject := range []string{ofNotes, ofB} {
			flipped(".log", 1)(a, subject)
		}
		a.Start()
		same(w, "before the repair", a.shows("gone"), "QUARANTINED")
		same(w, "salvaged records", tally(a.repair(ofNotes), "records"), "1 kept, 0 lost")
		same(w, "the deleted record", a.shows("gone"), "DELETED")

		repair := a.repair(ofB)
		mentions(w, repair.GetWarnings(), "may be offered again")
		mentions(w, a.Incidents("rollback", ofB), "may be offered again")
		a.expect("box", "acked")
	})
}

func TestCollectionAndLedgerBothDamagedRecoverFromMembers(t *testing.T) {
	Run(t, func(w *World) {
		a, b := stocked(w)
		for _, subject := range []string{notesLedger, ofNotes, "local", "ledger/decisions"} {
			flipped(".log", 40)(a, subject)
		}
		mentions(w, []string{fmt.Sprint(a.TryStart())}, "fedrelay store repair ledger/decisions")
		a.repair("ledger/decisions")
		a.Start()
		mentions(w, a.repair(notesLedger).GetWarnings(), "its collection cannot be read")
		a.repair(ofNotes)
		a.repair("local")
		same(w, "alone", a.shows("a.example/gone"), "RECOVERING")
		mentions(w, a.Incidents("rollback", notesLedger), "repaired")
		requireServing(a, b)
		a.Kill()
		a.Start()
		mentions(w, a.Incidents("rollback", notesLedger), "repaired")
	})
}

func TestRepairSurvivesACrashAtEveryWrite(t *testing.T) {
	var disks [2]*vfs.MemFS
	Run(t, func(w *World) {
		a, b := stocked(w)
		a.requireSound()
		without("ob")(a, ofB)
		garbled("m")(a, "ledger/marks")
		disks = [2]*vfs.MemFS{a.Snapshot(), b.Snapshot()}
	})
	for _, subject := range []string{ofB, "ledger/marks"} {
		// Most writes are Pebble's, to a store that nobody looks at yet. Of those, a few will do.
		for at, struck := int64(0), true; struck && !t.Failed(); at++ {
			Run(t, func(w *World) {
				a := w.NewMachine("a.example", disks[0].CrashClone(vfs.CrashCloneCfg{}))
				var all, counted atomic.Int64
				a.OnWrite = func(p *Process, write Write) error {
					inner := strings.Contains(write.Path, "/new")
					moves := !inner && (strings.Contains(write.Path, "/.repair") || strings.Contains(write.Path, "/damaged") || write.Path == StoreDir(subject))
					if (moves && all.Load() > 0 || inner && all.Add(1)%40 == 0) && counted.Add(1) == at+1 {
						p.Crash(Crash(at % 3))
					}
					return nil
				}
				_, err := a.Repair(subject)
				if struck = counted.Load() > at; !struck {
					same(w, fmt.Sprint("enough writes, with ", err), at > 10 && err == nil, true)
				}
				a.OnWrite = nil
				a.Start()
				a.repair(subject)
				mentions(w, a.Incidents("rollback", subject), "repaired")
				a.repair(ofB)
				same(w, "queued", a.Status().GetPeers()[0].GetQueued(), 1)
				a.expect("box", "in0", "in1")
			})
		}
	}
}

func TestAnotherRelaysKeysOrStoreAreNotCalledCorruption(t *testing.T) {
	Run(t, func(w *World) {
		a, b := stocked(w)
		own := a.Snapshot()
		a.PutBack(b.Snapshot(), "keys")
		mentions(w, []string{fmt.Sprint(a.TryStart())}, "wrong keyring")
		_, err := a.Unsound()
		mentions(w, []string{fmt.Sprint(err)}, "wrong keyring")

		a.PutBack(own, "keys")
		a.PutBack(b.Snapshot(), "data/"+ofNotes)
		a.Start()
		same(w, "a get", a.shows("a.example/kept"), "QUARANTINED")
		mentions(w, a.Incidents("credential", ofNotes), "another keyring")
		unsound, err := a.Unsound()
		same(w, fmt.Sprint(unsound, err), len(unsound) == 1 && unsound[0].GetState() == "foreign", true)
		_, err = a.Repair(ofNotes)
		mentions(w, []string{fmt.Sprint(err)}, "is not damaged")
		same(w, "corruption", bytes.Contains(w.Log(), []byte("corruption")), false)
		same(w, "damage in the status", strings.Contains(a.Status().String(), "damaged"), false)
	})
}

func TestCheckAndRepairOutlastTheirCalls(t *testing.T) {
	Run(t, func(w *World) {
		a, _ := stocked(w)
		without("ob")(a, ofB)
		a.Start()
		ctx := context.Background()
		await := func(job *apiv1.StoreJob) (_ *apiv1.StoreJob, calls int) {
			for ; !job.GetDone(); calls++ {
				call, cancel := context.WithTimeout(ctx, 30*time.Second)
				res, err := a.AwaitStoreJob(call, &apiv1.AwaitStoreJobRequest{Id: job.GetId()})
				cancel()
				w.must(err)
				job = res.GetJob()
			}
			return job, calls
		}
		check, err := a.CheckStores(ctx, &apiv1.CheckStoresRequest{Subjects: []string{"data/peers/B.example/"}})
		w.must(err)
		same(w, "state", check.GetJob().GetChecks()[0].GetState(), "damaged")
		a.Process().SlowDown(25 * time.Second)
		res, err := a.RepairStore(ctx, &apiv1.RepairStoreRequest{Subject: ofB})
		w.must(err)
		job, calls := await(res.GetJob())
		same(w, "it took several calls", calls > 1, true)
		same(w, "queued", tally(job.GetRepair(), "queued messages"), "1 kept, 1 lost")
		a.Process().SlowDown(0)
		same(w, "again", a.repair(ofB).GetOutcome(), "sound")

		w.must(failure(a.RemovePeer(ctx, &apiv1.RemovePeerRequest{Domain: "b.example"})))
		_, err = a.Disk().Stat(job.GetRepair().GetAside())
		same(w, "the damaged files outlive their peer", err == nil, false)
	})
}
