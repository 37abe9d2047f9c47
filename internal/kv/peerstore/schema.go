package peerstore

import (
	"bytes"

	"github.com/fedrelay/fedrelay/internal/kv"
	"github.com/fedrelay/fedrelay/internal/state"
)

// The tables. A run's number, and with it nearly every key, comes from a
// counter, so that Pebble is written in sequence.
const (
	totalsTable   = "T" // one row: totals
	deadTable     = "D" // by number: the head of some dead letters of one run
	deadBodyTable = "B" // by that number: their packed messages
	purgeTable    = "P" // by hash of a purge: it has been carried out
	lateTable     = "L" // by run: the inbox's late ids
	cursorTable   = "C" // by keyed hash of mailbox and epoch: cursor
	refusalTable  = "F" // by that hash, then message number: refusals in one run
	ageTable      = "A" // by time, then the key of a cursor or of refusals

	// Each box has these, after its own prefix.
	outPrefix, inPrefix = "o", "i"

	laneTable   = "l" // by lane: mailbox, number of messages
	headTable   = "h" // by lane, then run: runHead
	bodyTable   = "b" // by run: its packed messages
	expiryTable = "x" // by deadline, lane and run
	idTable     = "i" // by run: idBlock
)

// Schema is that of a peer's store.
var Schema = kv.NewSchema(
	kv.Kind{Kind: kept("peer.totals", "as long as the peer"), Tables: []string{totalsTable}},
	kv.Kind{Kind: kept("peer.purges", "as long as the peer"), Tables: []string{purgeTable}},

	kv.Kind{Kind: kept("outbox.runs", untilConfirmed), Tables: []string{outPrefix + laneTable, outPrefix + headTable}},
	kv.Kind{
		Kind:   kept("outbox.messages", untilConfirmed),
		Tables: []string{outPrefix + bodyTable}, Log: true, Content: true, Shed: runShelf(outPrefix).shed,
	},
	kv.Kind{
		Kind:   kept("outbox.ids", "queue.dedup_window, and while the message is held"),
		Tables: []string{outPrefix + idTable}, Log: true, Content: true,
	},
	deadlines("outbox.deadlines", outPrefix),

	kv.Kind{Kind: kept("inbox.runs", untilAcknowledged), Tables: []string{inPrefix + laneTable, inPrefix + headTable}},
	kv.Kind{
		Kind:   kept("inbox.messages", untilAcknowledged),
		Tables: []string{inPrefix + bodyTable}, Log: true, Content: true, Shed: runShelf(inPrefix).shed,
	},
	kv.Kind{Kind: kept("inbox.ids", "queue.dedup_window"), Tables: []string{inPrefix + idTable}, Log: true, Content: true},
	kv.Kind{Kind: kept("inbox.late-ids", "inbox.ids, and then inbound.max_ttl"), Tables: []string{lateTable}, Content: true},
	kv.Kind{Kind: kept("inbox.cursors", "inbound.max_ttl after the last use"), Tables: []string{cursorTable, refusalTable, ageTable}},
	deadlines("inbox.deadlines", inPrefix),

	kv.Kind{Kind: kept("dead.runs", "queue.dead_letter_ttl"), Tables: []string{deadTable}},
	kv.Kind{
		Kind:   kept("dead.messages", "queue.dead_letter_ttl"),
		Tables: []string{deadBodyTable}, Log: true, Content: true, Shed: deadShelf().shed,
	},

	kv.HeldKind("peer.held", isKept),
)

const (
	untilConfirmed    = "until the peer confirms, or queue.ttl"
	untilAcknowledged = "until acknowledged, or the message's lifetime"
)

// kept declares what nearly all of a peer's state is.
func kept(name, retention string) state.Kind {
	return state.Kind{
		Name: name, Owner: "queue", Authority: state.Authoritative, Consistency: state.Synced, Encryption: state.Sealed,
		Retention: retention, BackedUp: true, Format: 1, Needs: []state.Capability{state.Durable, state.Atomic, state.Ordered, state.Snapshot},
	}
}

// rebuildRuns is how many runs one step of a rebuild reads.
const rebuildRuns = 4096

// deadlines declares a box's index for expiry, which is derived from its heads.
func deadlines(name, prefix string) kv.Kind {
	k, b := kept(name, "as long as the run"), newBox(prefix)
	k.Authority, k.Encryption, k.BackedUp = state.Derived, state.KeysOnly, false
	return kv.Kind{Kind: k, Tables: []string{b.expiryTable}, Rebuild: func(tx *kv.Tx, from []byte) []byte {
		runs := 0
		for key, row := range tx.Rest(b.headTable, from) {
			if runs++; runs > rebuildRuns {
				return bytes.Clone(key)
			}
			l := &lane{id: kv.KeyNumber(key, b.headTable, 0)}
			tx.SetKey(b.expiryKey(readHead(tx.Fields(row), l, kv.KeyNumber(key, b.headTable, 1))))
		}
		return nil
	}}
}
