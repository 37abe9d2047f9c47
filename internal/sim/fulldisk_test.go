package sim

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/fedrelay/fedrelay/relay/apiv1"
)

const (
	mib         = 1 << 20
	letterBytes = 128 << 10
)

// cramped starts two relays, of which the first has a disk of this size.
func cramped(w *World, size int64, minFree string) (a, b *Relay) {
	w.T.Helper()
	a, b = pair(w, "", "")
	a.Stop()
	a.SetFile("relay.toml", a.readFile("relay.toml")+fmt.Sprintf("storage.min_free = %q\n", minFree))
	a.SetFree(Dir, size)
	a.Start()
	return a, b
}

func parcel(to *Relay, mailbox, id string) *apiv1.SendRequest {
	req := letters(to, mailbox, id)
	req.Messages[0].Payload = make([]byte, letterBytes)
	return req
}

// sendUntilFull returns the ids that were accepted.
func (r *Relay) sendUntilFull(request func(id string) *apiv1.SendRequest) (ids []string) {
	r.world.T.Helper()
	for {
		id := fmt.Sprint("m", len(ids))
		if _, err := r.Send(context.Background(), request(id)); err != nil {
			same(r.world, fmt.Sprint(err), strings.Fields(spell(err))[0], "DISK_FULL")
			return ids
		}
		ids = append(ids, id)
		time.Sleep(20 * time.Millisecond)
	}
}

func (r *Relay) reserveMiB(dir string) int {
	names, _ := r.Disk().List(Dir + "/" + dir + "/reserve")
	return len(names)
}

func (r *Relay) awaitRoom() {
	r.world.T.Helper()
	r.world.Within(time.Minute, "the disk has room again", func() bool { return len(r.Incidents("capacity", "disk")) == 0 })
}

func TestBacklogThatFillsTheDiskDrainsAndFreesIt(t *testing.T) {
	Run(t, func(w *World) {
		const size = 64 * mib
		a, b := cramped(w, size, "16MiB")
		w.Isolate(b)
		ids := a.sendUntilFull(func(id string) *apiv1.SendRequest { return parcel(b, "box", id) })
		same(w, "a backlog", len(ids)*letterBytes > 8*mib, true)

		w.Net.Heal()
		b.expect("box", ids...)
		a.awaitRoom()
		a.send(b, "box", "after")
		b.expect("box", "after")
	})
}

// A relay is started on a disk that is full to the last byte, or is running when that happens.
func TestDrainsOnADiskThatAnotherProgramFilled(t *testing.T) {
	for name, fill := range map[string]func(a *Relay){
		"running":   func(a *Relay) { a.SetFree(Dir, 0) },
		"stopped":   func(a *Relay) { a.Stop(); a.SetFree(Dir, 0); a.Start() },
		"power cut": func(a *Relay) { a.Kill(); a.SetFree(Dir, 0); a.Start() },
		"filled anew": func(a *Relay) {
			a.Kill()
			a.SetFree(Dir, 0)
			a.Start()
			a.Kill()
			a.SetFree(Dir, 0)
			a.Start()
		},
	} {
		t.Run(name, func(t *testing.T) {
			Run(t, func(w *World) {
				a, b := cramped(w, 100*mib, "12MiB")
				ids := numbered("m", 16*mib/letterBytes)
				for _, id := range ids {
					b.post(parcel(a, "box", id))
				}
				b.awaitDrained(a)
				w.Isolate(b)
				a.send(b, "box", "queued")
				w.Eventually("the reserve is whole", func() bool { return a.reserveMiB("data") == 12 })

				fill(a)
				w.Eventually("the incident", func() bool { return len(a.Incidents("capacity", "disk")) > 0 })
				_, err := a.Send(context.Background(), letters(b, "box", "refused"))
				same(w, fmt.Sprint(err), spell(err), "DISK_FULL true [b.example] -")
				w.Net.Heal()
				b.send(a, "later", "waits")
				b.awaitFate(a, "later", "waits", "FAILED_RETRYABLE DISK_FULL")
				b.expect("box", "queued")

				// Nobody else gives any space back.
				a.expect("box", ids...)
				a.expect("later", "waits")
				w.Eventually("the reserve is taken back", func() bool { return a.reserveMiB("data") == 12 })
				a.awaitRoom()
				a.send(b, "box", "refused")
			})
		})
	}
}

func TestPartOfABacklogFreesItsSpaceOnAFullDisk(t *testing.T) {
	for _, restart := range []bool{false, true} {
		t.Run(fmt.Sprint("restart ", restart), func(t *testing.T) {
			Run(t, func(w *World) {
				a, b := cramped(w, 200*mib, "32MiB")
				var kept, taken []string
				for i, id := range numbered("m", 12*mib/letterBytes) {
					if i%4 == 0 {
						taken = append(taken, id)
						b.post(parcel(a, "taken", id))
					} else {
						kept = append(kept, id)
						b.post(parcel(a, "kept", id))
					}
				}
				b.awaitDrained(a)
				a.Stop()
				a.Start() // That turns the log into tables.
				if restart {
					a.expect("taken", taken...)
					a.Stop() // What was deleted is counted only in memory.
					a.SetFree(Dir, 0)
					a.Start()
				} else {
					a.SetFree(Dir, 0)
					time.Sleep(10 * time.Second)
					a.expect("taken", taken...)
				}
				w.Within(10*time.Second, "a quarter is given back", func() bool { return a.Peer(b).GetDiskBytes() < 9*mib+mib/2 })
				a.expect("kept", kept...)
			})
		})
	}
}

func TestCompactionThatFindsNoRoomIsPutOff(t *testing.T) {
	Run(t, func(w *World) {
		a, b := cramped(w, 100*mib, "3MiB")
		ids := numbered("m", 12*mib/letterBytes)
		for _, id := range ids {
			b.post(parcel(a, "box", id))
		}
		b.awaitDrained(a)
		a.Stop()
		a.Start()
		a.ack(a.lease(&apiv1.FetchRequest{Mailbox: "box", MaxMessages: 3}))
		a.SetFree(Dir, 0)
		w.Eventually("a compaction fails", func() bool { return strings.Contains(string(w.Log()), "compaction put off") })
		same(w, "the reserve that is left for the log", a.reserveMiB("data"), 1)
		a.expect("box", ids[3:]...)
		a.awaitRoom()
	})
}

// Dead letters are copies, so a backlog that expires needs its own size again
// unless the originals leave the disk as it goes.
func TestBacklogExpiresOnAFullDisk(t *testing.T) {
	Run(t, func(w *World) {
		a, b := cramped(w, 200*mib, "24MiB")
		w.Isolate(b)
		ids := numbered("m", 40*mib/letterBytes)
		for _, id := range ids {
			req := parcel(b, "box", id)
			req.Ttl = durationpb.New(time.Hour)
			a.post(req)
		}
		a.Stop()
		a.Start()
		a.Stop()
		a.SetFree(Dir, 0)
		a.Jump(2 * time.Hour)
		a.Start()
		w.Eventually("all are dead letters", func() bool { return int(a.Peer(b).GetDeadLetters()) == len(ids) })
	})
}

func TestDeletingRecordsFreesAFullDisk(t *testing.T) {
	for _, full := range []string{"data", "ledger"} {
		t.Run(full, func(t *testing.T) {
			Run(t, func(w *World) {
				a, b := duo(w)
				a.SetFile("relay.toml", a.readFile("relay.toml")+"storage.min_free = '8MiB'\n")
				a.SetFree(Dir+"/data", 100*mib)
				a.SetFree(Dir+"/ledger", 100*mib)
				terms{writers: relays(a, b)}.share()
				w.Start()
				keys := numbered("k", 100)
				for _, key := range keys {
					a.write(putOf(key, strings.Repeat("v", letterBytes)))
				}
				converge(a, b)
				a.Stop()
				a.Start()
				a.Kill()
				a.SetFree(Dir+"/"+full, 0)
				a.Start()

				same(w, "a put", a.refusalOf(putOf("new", "v")), "DISK_FULL")
				mentions(w, a.Incidents("capacity", "disk"), Dir+"/"+full)
				a.writeEach(keys[:50], deleteOf)
				b.writeEach(keys[50:], deleteOf)
				converge(a, b)
				if full == "ledger" {
					same(w, "the other disk's reserve", a.reserveMiB("data"), 8)
					a.SetFree(Dir+"/ledger", 100*mib) // Tombstones free nothing there.
				}
				a.awaitRoom()
				a.write(putOf("new", "v"))
			})
		})
	}
}

func TestReserveGrowsWithTheDataAndFollowsMinFree(t *testing.T) {
	Run(t, func(w *World) {
		a, b := cramped(w, Plenty, "256MiB")
		same(w, "an empty relay's", a.reserveMiB("data")+a.reserveMiB("ledger"), 4)
		for _, id := range numbered("m", 3*mib/letterBytes) {
			a.post(parcel(b, "box", id))
		}
		a.Stop()
		same(w, "after 3 MiB", a.reserveMiB("data"), 8)
		a.Start()
		a.SetFile("relay.toml", strings.Replace(a.readFile("relay.toml"), "256MiB", "0B", 1))
		w.Eventually("there is none", func() bool { return a.reserveMiB("data")+a.reserveMiB("ledger") == 0 })
	})
}
