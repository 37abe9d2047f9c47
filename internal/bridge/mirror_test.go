package bridge_test

import (
	"crypto/rand"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/fedrelay/fedrelay/internal/bridge"
	"github.com/fedrelay/fedrelay/internal/postgres/pgtest"
	"github.com/fedrelay/fedrelay/internal/sim"
	"github.com/fedrelay/fedrelay/relay/apiv1"
)

const (
	notesOnly    = `collections = ["notes"]`
	mirroredKeys = "SELECT key FROM fedrelay.records ORDER BY collection, key"
	mirroredRows = "SELECT count(*)::text FROM fedrelay.records"
)

// share makes a collection that the given relays write.
func share(collection, more string, members ...*sim.Relay) {
	var writers string
	for _, r := range members {
		writers += fmt.Sprintf("%q, ", r.Domain)
	}
	for _, r := range members {
		r.SetFile("collections/"+collection+".toml", fmt.Sprintf("policy = 'tombstone-wins'\nwriters = [%s]\n%s", writers, more))
	}
}

func puts(value string, keys ...string) (mutations []*apiv1.Mutation) {
	for _, key := range keys {
		mutations = append(mutations, &apiv1.Mutation{Key: key, Generation: 1, Action: &apiv1.Mutation_Put{Put: []byte(value)}})
	}
	return mutations
}

func deletion(key string) *apiv1.Mutation {
	return &apiv1.Mutation{Key: key, Generation: 1, Action: &apiv1.Mutation_Delete{Delete: true}}
}

func (in *inbound) write(r *sim.Relay, collection string, mutations ...*apiv1.Mutation) {
	in.T.Helper()
	in.must(r.Write(in.T.Context(), &apiv1.WriteRequest{Collection: collection, OperationId: rand.Text(), Mutations: mutations}))
}

func (in *inbound) awaitMirrorIncidents(n int) {
	in.T.Helper()
	in.until("the incident follows", func() bool { return len(in.near.Incidents("replication", "postgres/records/notes")) == n })
}

func TestMirrorFollowsItsCollection(t *testing.T) {
	t.Parallel()
	pgtest.Shared(t).BothWays(t, func(t *testing.T, d *pgtest.Database) {
		withInbound(t, d, notesOnly, func(in *inbound) {
			const rows = "SELECT concat_ws('|', collection, key, value, generation, version, origin) FROM fedrelay.records ORDER BY key"
			share("notes", "allow_recreate = true", in.near, in.far)
			share("unlisted", "", in.near)
			in.Start()
			in.write(in.near, "unlisted", puts("x", "x")...)
			in.write(in.far, "notes", append(puts("\x00", "a", "b"), puts("", "é")...)...)
			in.await(d.App, rows, `notes|a|\x00|1|1|far.example`, `notes|b|\x00|1|1|far.example`, `notes|é|\x|1|1|far.example`)
			in.write(in.near, "notes", puts("A", "a")...)
			in.write(in.far, "notes", deletion("b"), deletion("never seen"))
			in.await(d.App, rows, `notes|a|\x41|1|2|near.example`, `notes|é|\x|1|1|far.example`)
			again := puts("B", "b")[0]
			again.Generation = 2
			in.write(in.far, "notes", again, deletion("é"))
			in.await(d.App, rows, `notes|a|\x41|1|2|near.example`, `notes|b|\x42|2|1|far.example`)
			in.refused(d.App, "DELETE FROM fedrelay.records", "UPDATE fedrelay.records SET value = ''", "TRUNCATE fedrelay.records",
				"INSERT INTO fedrelay.records (key) VALUES ('k')", "INSERT INTO fedrelay.readers VALUES ('', 'x')", "TABLE fedrelay.mirrors")
		})
	})
}

func TestTenantSeesOnlyTheCollectionsThatItMayRead(t *testing.T) {
	t.Parallel()
	withInbound(t, pgtest.Shared(t).Database(t).Pooled(t), `collections = ["notes", "prices"]`, func(in *inbound) {
		share("notes", "", in.near)
		share("prices", "", in.near)
		in.Start()
		shop, bank, stranger := tenantRole(t, in.db, "shop"), tenantRole(t, in.db, "bank"), tenantRole(t, in.db, "stranger")
		in.addTenant("shop", &apiv1.Grants{Read: []string{"prices"}, Write: []string{"notes"}})
		in.addTenant("bank", &apiv1.Grants{Read: []string{"*"}})
		in.write(in.near, "notes", puts("", "note")...)
		in.write(in.near, "prices", puts("", "price")...)
		in.await(bank, mirroredKeys, "note", "price")
		in.expect(in.query(shop, mirroredKeys), "price")
		in.expect(in.query(shop, "SELECT tenant || ' ' || collection FROM fedrelay.readers"), "shop prices")
		in.expect(in.query(stranger, mirroredKeys))

		in.addTenant("shop", &apiv1.Grants{Read: []string{"notes"}})
		in.must(in.near.RevokeTenant(t.Context(), &apiv1.RevokeTenantRequest{OperationId: rand.Text(), Name: "bank"}))
		in.await(shop, mirroredKeys, "note")
		in.await(bank, mirroredKeys)
	})
}

func TestMirrorMissesNothingWhoeverIsKilled(t *testing.T) {
	t.Parallel()
	prepare := func(in *inbound) {
		share("notes", "", in.near, in.far)
		in.Start()
		in.write(in.far, "notes", puts("", "0")...)
		in.await(in.db.App, mirroredKeys, "0")
	}
	killAtEachStep(t, notesOnly, "INSERT INTO fedrelay.mirrors", prepare, func(in *inbound, step int, restart func()) {
		next := fmt.Sprint(step + 1)
		in.write(in.far, "notes", append(puts("", next), deletion(fmt.Sprint(step)))...)
		restart()
		in.await(in.db.App, mirroredKeys, next)
	})
}

func TestRestoredDatabaseLosesDeletedRecordsAgain(t *testing.T) {
	t.Parallel()
	pgtest.Shared(t).BothWays(t, func(t *testing.T, d *pgtest.Database) {
		withInbound(t, d, notesOnly, func(in *inbound) {
			share("notes", "", in.near)
			in.Start()
			shop := tenantRole(t, d, "shop")
			in.addTenant("shop", &apiv1.Grants{Read: []string{"notes"}})
			in.write(in.near, "notes", puts("", "deleted", "kept")...)
			in.await(shop, mirroredKeys, "deleted", "kept")
			dump := d.Dump(t)

			in.addTenant("shop", &apiv1.Grants{})
			in.write(in.near, "notes", append(puts("", "later"), deletion("deleted"))...)
			in.await(d.App, mirroredKeys, "kept", "later")
			in.near.Stop()
			in.near.Jump(365 * 24 * time.Hour)
			in.Start()
			in.until("the tombstone loses its name", func() bool {
				page, err := in.near.Changes(t.Context(), &apiv1.ChangesRequest{Collection: "notes"})
				in.must(page, err)
				return slices.ContainsFunc(page.GetChanges(), func(c *apiv1.Change) bool { return c.GetRecord().GetKey() == "" })
			})
			d.Restore(t, dump)
			in.await(d.App, mirroredKeys, "kept", "later")
			in.await(shop, mirroredKeys)
		})
	})
}

// The relay may be busy with a page when the database goes back.
func TestPageIsNotAppliedOntoAnOlderCursor(t *testing.T) {
	t.Parallel()
	withInbound(t, pgtest.Shared(t).Database(t), notesOnly, func(in *inbound) {
		share("notes", "", in.near)
		in.Start()
		in.write(in.near, "notes", puts("", "a")...)
		in.await(in.db.App, mirroredKeys, "a")
		old := in.query(pgtest.Superuser, "SELECT cursor FROM fedrelay.mirrors")[0]
		in.write(in.near, "notes", puts("", "b")...)
		in.await(in.db.App, mirroredKeys, "a", "b")

		restore := in.db.Connect(t, pgtest.Superuser)
		in.must(restore.Exec(t.Context(), "BEGIN; DELETE FROM fedrelay.records WHERE key = 'b'"))
		in.must(restore.Exec(t.Context(), "UPDATE fedrelay.mirrors SET cursor = $1", old))
		in.write(in.near, "notes", puts("", "c")...)
		in.await(pgtest.Superuser, "SELECT wait_event_type FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'", "Lock")
		in.must(restore.Exec(t.Context(), "COMMIT"))
		in.await(in.db.App, mirroredKeys, "a", "b", "c")
	})
}

func TestMirrorStartsAgainWhenItsCursorIsLost(t *testing.T) {
	t.Parallel()
	withInbound(t, pgtest.Shared(t).Database(t), notesOnly, func(in *inbound) {
		share("notes", "", in.near)
		in.Start()
		// Each lot is more than a batch.
		in.write(in.near, "notes", puts("", append(numbered("kept", 5500), "deleted")...)...)
		old := in.near.Snapshot()
		in.write(in.near, "notes", append(puts("", numbered("lost", 5500)...), deletion("deleted"))...)
		in.await(in.db.App, mirroredRows, "11000")
		in.near.Stop()
		in.db.Exec(t, pgtest.Superuser, "CREATE TABLE before AS SELECT key FROM fedrelay.records WHERE key LIKE 'kept%'; "+
			"ALTER TABLE before ADD collection text DEFAULT 'notes', ADD FOREIGN KEY (collection, key) REFERENCES fedrelay.records; "+
			"CREATE INDEX ON before (collection, key)") // No row that is to stay may be missing meanwhile.
		in.near.PutBack(old, "data")
		in.Start()
		in.await(in.db.App, mirroredRows, "5500")
		in.expect(in.query(in.db.App, mirroredKeys), numbered("kept", 5500)...)
	})
}

func TestMirrorWaitsForARecoveringCollection(t *testing.T) {
	t.Parallel()
	withInbound(t, pgtest.Shared(t).Database(t), `collections = ["notes", "prices"]`, func(in *inbound) {
		share("notes", "", in.near, in.far)
		share("prices", "", in.near)
		in.Start()
		in.write(in.far, "notes", puts("", "a", "b")...)
		in.await(in.db.App, mirroredKeys, "a", "b")
		in.near.Stop()
		in.write(in.far, "notes", deletion("a"))
		in.far.Stop()
		in.near.Options.Restored = true
		in.near.Start()
		in.awaitMirrorIncidents(1)
		in.write(in.near, "prices", puts("", "price")...)
		in.await(in.db.App, mirroredKeys, "a", "b", "price")
		in.far.Start()
		in.await(in.db.App, mirroredKeys, "b", "price")
		in.awaitMirrorIncidents(0)
	})
}

func TestRowsGoWithTheirCollection(t *testing.T) {
	t.Parallel()
	withInbound(t, pgtest.Shared(t).Database(t), notesOnly, func(in *inbound) {
		share("notes", "", in.near)
		in.Start()
		in.write(in.near, "notes", puts("", numbered("k", 5500)...)...)
		in.await(in.db.App, mirroredRows, "5500")
		in.near.Remove("collections/notes.toml")
		in.awaitMirrorIncidents(1)
		in.expect(in.query(pgtest.Superuser, mirroredRows), "0")
		share("notes", "", in.near)
		in.await(in.db.App, mirroredRows, "5500")
		in.awaitMirrorIncidents(0)

		in.must(in.near.RemoveCollection(t.Context(), &apiv1.RemoveCollectionRequest{OperationId: rand.Text(), Collection: "notes"}))
		share("notes", "", in.near)
		in.write(in.near, "notes", puts("", "new")...)
		in.await(in.db.App, mirroredKeys, "new")

		in.near.Stop()
		in.configure("")
		in.Start()
		in.await(pgtest.Superuser, "SELECT key FROM fedrelay.records UNION SELECT collection FROM fedrelay.mirrors UNION SELECT collection FROM fedrelay.readers")
	})
}

func TestKeyThatPostgresCannotHoldStopsNoOthers(t *testing.T) {
	t.Parallel()
	for bad, d := range map[string]*pgtest.Database{"\x00": pgtest.Shared(t).Database(t), "😀": latin1(t)} {
		withInbound(t, d, notesOnly, func(in *inbound) {
			share("notes", "", in.near)
			in.Start()
			in.write(in.near, "notes", puts(bad, "a", sim.Secret+bad, "b")...)
			in.await(d.App, mirroredKeys, "a", "b")
			in.until("an incident says so", func() bool { return len(in.near.Incidents("replication", "postgres/keys/notes")) == 1 })
			in.write(in.near, "notes", deletion(sim.Secret+bad), deletion("a"))
			in.await(d.App, mirroredKeys, "b")
		})
	}
}

func TestMirrorPlansScanNothing(t *testing.T) {
	t.Parallel()
	d := setUp(t, pgtest.Shared(t).Database(t))
	const fill = "INSERT INTO fedrelay.records SELECT $1::text, n, '', 1, 1, 'a.example', int4send(n), 2 - (n % 2) FROM generate_series(1, 25000) n"
	d.Exec(t, pgtest.Superuser, "ALTER TABLE fedrelay.records SET (autovacuum_enabled = off); INSERT INTO fedrelay.readers VALUES ('', 'old'), ('', 'new')")
	d.Exec(t, pgtest.Superuser, fill, "old")
	d.Exec(t, pgtest.Superuser, "ANALYZE")
	d.Exec(t, pgtest.Superuser, fill, "new") // The statistics know nothing of it.
	var ids [][]byte
	for n := range 100 {
		ids = append(ids, []byte{0, 0, 0, byte(n)})
	}
	d.CheckPlan(t, d.App, 10, "SELECT value FROM fedrelay.records WHERE collection = 'old' AND key = '17'")
	for _, c := range []string{"old", "new"} {
		d.CheckPlan(t, d.Relay, 10, bridge.LastPass, c)
		d.CheckPlan(t, d.Relay, 200, bridge.DeleteRecords, c, ids)
		d.CheckPlan(t, d.Relay, 10, bridge.PutRecords, c, 2, []string{"1"}, ids[1:2], ids[:1], []int64{1}, []int64{2}, []string{"a.example"})
		d.CheckPlan(t, d.Relay, 5000, bridge.SweepRecords, c, 2, 5000)
		d.CheckPlan(t, d.Relay, 10, bridge.SweepRecords, c, 1, 5000)
	}
}
