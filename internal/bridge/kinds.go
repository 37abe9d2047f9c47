package bridge

import "github.com/fedrelay/fedrelay/internal/state"

// Engine is the application's database. Its backups are the application's.
var Engine = state.Engine{Name: "postgres", Offers: []state.Capability{state.Durable, state.Atomic, state.Ordered, state.Snapshot}}

// A Kind is state that the bridge keeps in some tables.
type Kind struct {
	state.Kind
	Tables []string
}

// Kinds account for every table of the [Schema].
var Kinds = []Kind{
	declare("postgres.setup", state.Authoritative, "until the schema is dropped", "migrations", "roles", "privileges"),
	declare("postgres.outbox", state.Authoritative, "until the relay has synced it", "outbox", "outbox_mark"),
	declare("postgres.failed", state.Authoritative, "until an application deletes it", "failed"),
	declare("postgres.inbox", state.Authoritative, "until an application deletes it", "inbox"),
	declare("postgres.delivered", state.Authoritative, "until acknowledged, and pushed out by newer ones", "delivered", "handovers"),
	declare("postgres.records", state.Rebuildable, "as long as the record, while its collection is mirrored", "records", "readers", "mirrors"),
}

func declare(name string, authority state.Authority, retention string, tables ...string) Kind {
	for i, table := range tables {
		tables[i] = "fedrelay." + table
	}
	return Kind{Tables: tables, Kind: state.Kind{
		Name: name, Owner: "bridge", Authority: authority, Consistency: state.Synced, Encryption: state.Clear,
		Retention: retention, Format: len(Schema.Migrations), Needs: []state.Capability{state.Durable, state.Atomic},
	}}
}
