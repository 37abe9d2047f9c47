package recordstore

import (
	"github.com/fedrelay/fedrelay/internal/kv"
	"github.com/fedrelay/fedrelay/internal/state"
)

// The tables of a collection's store.
const (
	summaryTable   = "s" // one row
	feedTable      = "f" // by change number: a record
	indexTable     = "k" // by owner, bucket and key id: where in the feed it is
	digestTable    = "d" // by owner and first digit of the bucket: 16 digests
	usageTable     = "u" // by owner: bytes
	journalTable   = "j" // by change number: a tombstone that the ledger may lack
	operationTable = "o" // by operation id: its results
	expiryTable    = "x" // in order of commit: what a transaction left to forget
	forgotTable    = "g" // one row: the time of the youngest operation that is forgotten
	cursorTable    = "c" // by domain
	provenTable    = "p" // by domain
)

// Schema is that of a collection's store.
var Schema = kv.NewSchema(
	kv.Kind{Kind: declare("records.summary", state.Authoritative, "as long as the collection"), Tables: []string{summaryTable}},
	kv.Kind{Kind: declare("records.entries", state.Authoritative, "until replaced; tombstones for ever"), Tables: []string{feedTable}, Content: true},
	kv.Kind{
		Kind:   declare("records.index", state.Derived, "as long as the entry"),
		Tables: []string{indexTable, digestTable, usageTable}, Rebuild: rebuildIndex,
	},
	kv.Kind{Kind: declare("records.journal", state.Authoritative, "until the ledger has it"), Tables: []string{journalTable}},
	kv.Kind{Kind: declare("records.operations", state.Authoritative, "the collection's dedup_window"), Tables: []string{operationTable, expiryTable, forgotTable}},
	kv.Kind{Kind: declare("records.cursors", state.Rebuildable, "as long as the collection"), Tables: []string{cursorTable, provenTable}},
	kv.HeldKind("records.held", func(k kv.Kept) bool { return !ReadKept(k).Deleted }),
)

// The tables of a ledger's store.
const (
	markTable      = "m" // one row
	tombstoneTable = "t" // by key id
)

// LedgerSchema is that of a collection's ledger.
var LedgerSchema = kv.NewSchema(
	kv.Kind{Kind: declare("ledger.tombstones", state.Authoritative, "for ever"), Tables: []string{markTable, tombstoneTable}},
)

func declare(name string, authority state.Authority, retention string) state.Kind {
	return state.Kind{
		Name: name, Owner: "records", Authority: authority, Consistency: state.Synced, Encryption: state.Sealed,
		Retention: retention, BackedUp: authority != state.Derived, Format: 1,
		Needs: []state.Capability{state.Durable, state.Atomic, state.Ordered, state.Snapshot},
	}
}
