package sim

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/fedrelay/fedrelay/relay/apiv1"
)

// largestFile returns the one that has most of a store's payloads.
func (r *Relay) largestFile(subject string) File {
	return slices.MaxFunc(r.Files(subject), func(a, b File) int { return int(a.Size - b.Size) })
}

func TestDamageUnderARunningRelayIsMetAndRepairedWithoutARestart(t *testing.T) {
	for name, meet := range map[string]func(a *Relay){
		"by a fetch": func(a *Relay) { _, _ = a.Fetch(context.Background(), &apiv1.FetchRequest{Mailbox: "box"}) },
		"by an erasure": func(a *Relay) {
			a.expectFirst("m0")
			_, _ = a.CompactStores(context.Background(), &apiv1.CompactStoresRequest{})
		},
	} {
		t.Run(name, func(t *testing.T) {
			Run(t, func(w *World) {
				a, b, c := trio(w)
				w.Start()
				for _, id := range numbered("m", 9) {
					req := letters(a, "box", id)
					req.Messages[0].Payload = noise(64 << 10)
					b.post(req)
				}
				b.awaitDrained(a)
				w.Within(2*time.Minute, "the store closes", func() bool { return !a.hasOpen(b) })
				a.send(b, "other", "opens it") // That turns the log into a table.
				a.awaitDrained(b)
				f := a.largestFile(ofB)
				a.FlipBit(f.Path, 8*(f.Size/2))

				meet(a)
				same(w, "state", a.Peer(b).GetState(), "quarantined")
				mentions(w, a.Incidents("corruption", ofB), "fedrelay store repair "+ofB)
				c.send(a, "healthy", "served")
				a.expect("healthy", "served")
				b.send(a, "late", "waits")
				b.awaitFate(a, "late", "waits", "FAILED_RETRYABLE QUARANTINED")

				waiting := make(chan []string)
				go func() {
					res, _ := a.Fetch(context.Background(), &apiv1.FetchRequest{Mailbox: "box", Wait: durationpb.New(time.Minute)})
					waiting <- idsOf(res.GetDeliveries())
				}()
				time.Sleep(time.Second)
				repair, began := a.repair(ofB), time.Now()
				got := <-waiting
				same(w, "the fetch that waited was woken", time.Since(began) < time.Second, true)
				same(w, "received", tally(repair, "received messages"), fmt.Sprint(len(got), " kept, 1 lost"))
				same(w, fmt.Sprint("the order of ", got), slices.IsSorted(got) && !slices.Contains(got, "m4"), true)
				a.expect("late", "waits")
				same(w, "corruption", len(a.Incidents("corruption", ofB)), 0)
			})
		})
	}
}

func TestRepairKeepsPausesAndHolds(t *testing.T) {
	Run(t, func(w *World) {
		a, b := stocked(w)
		a.Start()
		id := a.hold(&apiv1.HoldTerms{Domain: b.Domain, Mailbox: "box"})
		a.expectFirst("in0") // One Ack takes its runs in no order.
		a.expectFirst("in1")
		w.must(failure(a.PausePeer(context.Background(), &apiv1.PausePeerRequest{Domain: b.Domain})))
		a.Stop()
		without("H")(a, ofB)
		raw("zebra")(a, "local")
		a.Start()
		unsound, err := a.Unsound()
		w.must(err)
		mentions(w, []string{fmt.Sprint(unsound)}, "counts 2 items of the hold")

		same(w, "held", tally(a.repair(ofB), "items of holds"), "1 kept, 1 lost")
		same(w, "with the local store damaged", a.Peer(b).GetState(), "paused")
		same(w, "the local store", a.repair("local").GetOutcome(), "whole")
		a.Kill()
		a.Start()
		same(w, "after a restart", a.Peer(b).GetState(), "paused")
		same(w, "kept", a.kept(id), "acknowledged:in1")
	})
}

func TestRepairBringsBackNoRemovedPeersMessages(t *testing.T) {
	Run(t, func(w *World) {
		a, b := stocked(w)
		a.requireSound()
		old := a.Snapshot()
		a.Start()
		w.must(failure(a.RemovePeer(context.Background(), &apiv1.RemovePeerRequest{Domain: b.Domain})))
		a.Stop()
		a.PutBack(old, "data")
		cutShort("MANIFEST")(a, ofB)
		repair := a.repair(ofB)
		same(w, "queued", tally(repair, "queued messages"), "0 kept, 0 lost")
		mentions(w, repair.GetDamage(), "last removal")
	})
}

func TestStoreThatVanishesIsRepairedEmpty(t *testing.T) {
	Run(t, func(w *World) {
		a, b := stocked(w)
		a.Start()
		w.must(a.Disk().RemoveAll(StoreDir(ofNotes)))
		unsound, err := a.Unsound()
		same(w, fmt.Sprint(unsound, err), len(unsound) == 1 && unsound[0].GetSubject() == ofNotes, true)
		same(w, "files put aside", a.repair(ofNotes).GetAside(), "")
		requireServing(a, b)
	})
}

func TestRepairWithoutRoomChangesNothing(t *testing.T) {
	Run(t, func(w *World) {
		a, _ := stocked(w)
		without("ob")(a, ofB)
		a.Start()
		a.SetFree(Dir+"/data", 512<<10)
		_, err := a.Repair(ofB)
		mentions(w, []string{fmt.Sprint(err)}, "DISK_FULL", "make room")
		a.SetFree(Dir+"/data", Plenty)
		same(w, "queued", tally(a.repair(ofB), "queued messages"), "1 kept, 1 lost")
	})
}
