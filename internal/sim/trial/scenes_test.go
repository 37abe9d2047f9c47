package trial

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/fedrelay/fedrelay/internal/sim"
	"github.com/fedrelay/fedrelay/internal/sim/check"
	"github.com/fedrelay/fedrelay/relay/apiv1"
)

// scene is something that a relay does, in which any write may go wrong.
type scene struct {
	name    string
	records bool
	// long marks a scene that is mostly Pebble opening and creating stores.
	long bool
	// prepare comes before the writes that count, and act makes them.
	prepare, act func(*stage)
	// after, if set, is done to the relay before its last start.
	after func(*stage)
}

// stage is two relays, of which one suffers.
type stage struct {
	*trial
	victim, peer *sim.Relay
	serial       atomic.Int64
	copy         diskCopy
}

const (
	stageCollection = "profiles"
	// doomed is the key that scenes delete.
	doomed = sim.Secret + "-doomed"
	// syncTime is well above a round trip, so that an answer which does not
	// wait for its sync gets there first.
	syncTime = 10 * time.Millisecond
)

func scenes() []scene {
	warm := func(st *stage) {
		st.start()
		st.work()
		time.Sleep(time.Second)
	}
	return []scene{
		{name: "first start", long: true, records: true, prepare: func(st *stage) { st.peer.Start() }, act: (*stage).tryStart},
		{name: "first send", long: true, prepare: (*stage).start, act: func(st *stage) { st.send(st.victim, st.peer) }},
		{name: "send", prepare: warm, act: func(st *stage) { overlap(func() { st.send(st.victim, st.peer) }) }},
		{name: "receive", prepare: warm, act: func(st *stage) { overlap(func() { st.send(st.peer, st.victim) }) }},
		{name: "ack", prepare: warm, act: func(st *stage) { overlap(st.consume) }},
		{name: "put", records: true, prepare: warm, act: func(st *stage) { overlap(func() { st.put(st.victim, st.fresh()) }) }},
		{name: "put from a peer", records: true, prepare: warm, act: func(st *stage) { overlap(func() { st.put(st.peer, st.fresh()) }) }},
		deletion("delete", warm, func(st *stage) *sim.Relay { return st.victim }),
		deletion("delete from a peer", warm, func(st *stage) *sim.Relay { return st.peer }),
		deletion("delete that the peer edits offline", warm, func(st *stage) *sim.Relay {
			st.Isolate(st.victim)
			for range 3 {
				st.write(st.peer, &apiv1.Mutation{Key: doomed, Action: &apiv1.Mutation_Put{Put: []byte(st.fresh())}})
			}
			return st.victim
		}),
		restoration("restore", warm, nil),
		restoration("restore after a wipe", warm, []string{"data", "ledger"}),
		{name: "restart", long: true, records: true, prepare: warm, act: func(st *stage) {
			st.history.Note(st.victim.Domain, "STOPS: %v", st.victim.TryStop())
			st.history.Crashed(st.victim.Domain)
			st.tryStart()
		}},
	}
}

// deletion is a scene that tests the ledger: after the mishap, the victim gets
// back its data from before the deletion, and has no peer to ask.
func deletion(name string, warm func(*stage), deleter func(*stage) *sim.Relay) scene {
	return scene{
		name: name, records: true,
		prepare: func(st *stage) {
			warm(st)
			st.put(st.victim, doomed)
			time.Sleep(time.Second)
			st.copy = diskCopy{st.history.Note(st.victim.Domain, "COPIED"), st.victim.Snapshot()}
		},
		act: func(st *stage) {
			at := deleter(st)
			var watching sync.WaitGroup
			watching.Go(func() { overlap(func() { st.look(doomed) }) })
			st.write(at, &apiv1.Mutation{Key: doomed, Action: &apiv1.Mutation_Delete{Delete: true}})
			watching.Wait()
		},
		after: func(st *stage) {
			st.stop(st.victim)
			st.victim.PutBack(st.copy.disk, "data")
			st.history.RolledBack(st.victim.Domain, check.Rollback{To: st.copy.made})
			st.Isolate(st.victim)
			st.victim.Start()
			// An operator ends the recovery, so that only the ledger stands guard.
			_, _ = call(st.trial, st.victim.Domain, st.victim.RecoverCollection, &apiv1.RecoverCollectionRequest{Collection: stageCollection})
			st.look(doomed)
		},
	}
}

// restoration is a scene in which the victim is restored from before a deletion
// and a new version. It is simply started afterwards, however far that got.
func restoration(name string, warm func(*stage), wiped []string) scene {
	const edited, late = sim.Secret + "-edited", sim.Secret + "-late"
	return scene{
		name: name, records: true, long: true,
		prepare: func(st *stage) {
			warm(st)
			st.put(st.victim, doomed)
			st.put(st.victim, edited)
			st.takeBackup(st.victim)
			st.start()
			st.write(st.victim, &apiv1.Mutation{Key: doomed, Action: &apiv1.Mutation_Delete{Delete: true}})
			st.put(st.victim, edited)
			st.work()
			_, _ = call(st.trial, st.victim.Domain, st.victim.Send, &apiv1.SendRequest{
				To: []string{st.peer.Domain}, Mailbox: sim.Secret, Messages: []*apiv1.Message{{Id: late}},
			})
			time.Sleep(time.Second)
			st.stop(st.victim)
			if st.victim.Remove(wiped...); wiped != nil {
				st.history.RolledBack(st.victim.Domain, check.Rollback{Ledger: true})
			} else {
				st.history.RolledBack(st.victim.Domain, check.Rollback{To: st.backups[st.victim.Domain].made, Announced: true, Unfinished: true})
			}
		},
		act: func(st *stage) {
			st.history.Note(st.victim.Domain, "RESTORED: %v", st.restore(st.victim))
		},
		after: func(st *stage) {
			st.stop(st.victim)
			st.Isolate(st.victim)
			st.victim.Start()
			st.look(doomed)
			st.look(edited)
			_, err := call(st.trial, st.victim.Domain, st.victim.Trace, &apiv1.TraceRequest{To: st.peer.Domain, Mailbox: sim.Secret, Id: late})
			mailRestored, recordsRestored := err != nil, len(st.victim.Incidents("rollback", "collections/"+stageCollection)) > 0
			if wiped == nil && mailRestored != recordsRestored {
				st.T.Errorf("the restore stopped halfway: messages restored: %t; records restored: %t", mailRestored, recordsRestored)
			}
		},
	}
}

// set makes the relays, and does not start them.
func (s scene) set(w *sim.World) *stage {
	p := plan{
		Settings: check.Defaults(), domains: []string{"a.example", "b.example"},
		// With one message to a round trip, the link reads the queue during syncs.
		tuning: "retry = {initial = '100ms', max = '1s', timeout = '2s'}\nbatch = {max_messages = 1, in_flight = 1}",
	}
	if s.records {
		p.collections = []string{stageCollection}
		p.Collections = map[string]check.Collection{
			stageCollection: {Policy: "tombstone-wins", Writers: p.domains, RecoveryTimeout: time.Hour},
		}
	}
	t := p.build(w)
	return &stage{trial: t, victim: t.relays[0], peer: t.relays[1]}
}

func (st *stage) start() {
	st.Start()
	st.victim.Process().SlowDown(syncTime)
	time.Sleep(100 * time.Millisecond) // for the link
}

func (st *stage) tryStart() {
	if err := st.victim.TryStart(); err != nil {
		st.history.Note(st.victim.Domain, "DOES NOT START: %v", err)
	}
}

// overlap runs a step several times, each during the sync of the one before.
func overlap(step func()) {
	var steps sync.WaitGroup
	for range 4 {
		steps.Go(step)
		time.Sleep(syncTime * 7 / 10)
	}
	steps.Wait()
}

// work writes to each of the victim's stores.
func (st *stage) work() {
	st.send(st.victim, st.peer)
	st.send(st.peer, st.victim)
	st.send(st.peer, st.victim)
	if len(st.settings.Collections) > 0 {
		key := st.fresh()
		st.put(st.victim, st.fresh())
		st.write(st.victim, &apiv1.Mutation{Key: key, Action: &apiv1.Mutation_Delete{Delete: true}})
	}
}

func (st *stage) send(from, to *sim.Relay) {
	req := &apiv1.SendRequest{To: []string{to.Domain}, Mailbox: sim.Secret}
	for range 2 {
		req.Messages = append(req.Messages, &apiv1.Message{Id: st.fresh(), Payload: []byte(sim.Secret)})
	}
	_, _ = call(st.trial, from.Domain, from.Send, req)
}

func (st *stage) consume() {
	res, _ := call(st.trial, st.victim.Domain, st.victim.Fetch, &apiv1.FetchRequest{Mailbox: "*", MaxMessages: 1})
	_, _ = call(st.trial, st.victim.Domain, st.victim.Ack, &apiv1.AckRequest{Receipts: receipts(res.GetDeliveries())})
}

func (st *stage) put(at *sim.Relay, key string) {
	st.write(at, &apiv1.Mutation{Key: key, Action: &apiv1.Mutation_Put{Put: []byte(st.fresh())}})
}

func (st *stage) write(at *sim.Relay, m *apiv1.Mutation) {
	_, _ = call(st.trial, at.Domain, at.Write, &apiv1.WriteRequest{Collection: stageCollection, OperationId: st.fresh(), Mutations: []*apiv1.Mutation{m}})
	_, _ = call(st.trial, at.Domain, at.Confirm, &apiv1.ConfirmRequest{Collection: stageCollection, Key: m.GetKey()})
}

func (st *stage) look(key string) {
	_, _ = call(st.trial, st.victim.Domain, st.victim.Get, &apiv1.GetRequest{Collection: stageCollection, Key: key})
}
