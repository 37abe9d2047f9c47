package bridge_test

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/fedrelay/fedrelay/internal/bridge"
	"github.com/fedrelay/fedrelay/internal/postgres/pgtest"
	"github.com/fedrelay/fedrelay/relay/apiv1"
)

func TestOutboxSendsWhatCommitsOnceAndInOrder(t *testing.T) {
	outBothWays(t, func(t *testing.T, r *outRig) {
		r.Start()
		r.exec(`BEGIN; SELECT fedrelay.send('b.example', 'orders', 'never', ''), fedrelay.put('profiles', 'never', ''); ROLLBACK`)
		r.exec("BEGIN")
		ids := r.send("b.example", 1, 9000) // More than a batch.
		r.exec(`SAVEPOINT s; SELECT fedrelay.send('b.example', 'orders', 'undone', ''); ROLLBACK TO s;
			SELECT fedrelay.send('B.Example.', 'orders', 'é', '\x00ff', '{"type": "ü"}', '1 hour');
			SELECT fedrelay.send('b.example', 'orders', 'empty', '', ttl => '1 day');
			SELECT fedrelay.send('b.example', 'orders', 'empty', '', ttl => '1 day');
			COMMIT`)
		r.awaitLeft(0)
		all := r.deliveries(r.b)
		var got []string
		for _, d := range all {
			got = append(got, d.GetMessage().GetId())
		}
		if r.want("delivered", got, append(ids, "é", "empty")); t.Failed() {
			return
		}
		if m := all[9000].GetMessage(); string(m.GetPayload()) != "\x00\xff" || !maps.Equal(m.GetHeaders(), map[string]string{"type": "ü"}) {
			t.Errorf("it arrived as %v", m)
		}
		r.wantRecord("profiles", "never", "NOT_FOUND")
		r.wantFailed()
	})
}

func TestOutboxAppliesATTL(t *testing.T) {
	outDirect(t, func(_ *testing.T, r *outRig) {
		r.a.Start()
		r.exec(`SELECT fedrelay.send('b.example', 'orders', 'brief', '', NULL, '1 hour'), fedrelay.send('b.example', 'orders', 'lasting', '')`)
		r.awaitLeft(0)
		r.age(2 * time.Hour)
		r.Within(time.Minute, "one expires", func() bool { return r.a.Peer(r.b).GetDeadLetters() == 1 })
		r.b.Start()
		r.wantDelivered(r.b, "lasting")
	})
}

func TestOutboxPutsAndDeletes(t *testing.T) {
	outBothWays(t, func(t *testing.T, r *outRig) {
		r.collection("lives", "monotonic-version", "allow_recreate = true")
		r.a.Start()
		r.exec(`SELECT fedrelay.put('profiles', 'alice', n::text::bytea) FROM generate_series(1, 100) n;
			SELECT fedrelay.put('profiles', 'empty', ''), fedrelay.put('profiles', 'bob', 'x');
			SELECT fedrelay.delete('profiles', 'bob');
			SELECT fedrelay.put('lives', 'cat', 'first', 7, 1);
			SELECT fedrelay.delete('lives', 'cat', generation => 1);
			SELECT fedrelay.put('lives', 'cat', 'second', generation => 2, version => 3)`)
		r.awaitLeft(0)
		r.wantRecord("profiles", "alice", "100 g1 v100")
		r.wantRecord("profiles", "empty", " g1 v1")
		r.wantRecord("profiles", "bob", "DELETED")
		r.wantRecord("lives", "cat", "second g2 v3")
		r.wantFailed()
	})
}

func TestBadArgumentsFailTheCallersTransaction(t *testing.T) {
	t.Parallel()
	d := setUp(t, pgtest.Shared(t).Database(t))
	app := d.Connect(t, d.App)
	const big, headers = "repeat('x', 2097152)::bytea", "(SELECT jsonb_object_agg(n, '') FROM generate_series(1, %d) n)"
	for call, want := range map[string]string{
		"send(NULL, 'm', 'i', '')":                                             "INVALID: to_domain",
		"send('', 'm', 'i', '')":                                               "INVALID: to_domain",
		"send('b example', 'm', 'i', '')":                                      "INVALID: to_domain",
		"send('b..example', 'm', 'i', '')":                                     "INVALID: to_domain",
		"send('b-.example', 'm', 'i', '')":                                     "INVALID: to_domain",
		"send(E'b.example\\n', 'm', 'i', '')":                                  "INVALID: to_domain",
		"send(repeat('b', 64), 'm', 'i', '')":                                  "INVALID: to_domain",
		"send(repeat('b.', 121), 'm', 'i', '')":                                "INVALID: to_domain",
		"send('b', NULL, 'i', '')":                                             "INVALID: a mailbox",
		"send('b', 'a b', 'i', '')":                                            "INVALID: a mailbox",
		"send('b', 'a*', 'i', '')":                                             "INVALID: a mailbox",
		"send('b', 'é', 'i', '')":                                              "INVALID: a mailbox",
		"send('b', repeat('m', 201), 'i', '')":                                 "INVALID: a mailbox",
		"send('b', 'm', '', '')":                                               "INVALID: a message has no id",
		"send('b', 'm', NULL, '')":                                             "INVALID: a message has no id",
		"send('b', 'm', repeat('é', 129), '')":                                 "TOO_LARGE: the id",
		"send('b', 'm', 'i', NULL)":                                            "INVALID: the payload",
		"send('b', 'm', 'i', 'x' || " + big + ")":                              "TOO_LARGE: the payload",
		"send('b', 'm', 'i', '', '[]')":                                        "INVALID: headers",
		`send('b', 'm', 'i', '', '{"n": 1}')`:                                  "INVALID: the value of each header",
		"send('b', 'm', 'i', '', " + fmt.Sprintf(headers, 65) + ")":            "TOO_LARGE: there are more",
		"send('b', 'm', 'i', '', jsonb_build_object('n', repeat('x', 16384)))": "TOO_LARGE: the headers",
		"send('b', 'm', 'i', '', ttl => '0')":                                  "INVALID: give a ttl",
		"send('b', 'm', 'i', '', ttl => '101 years')":                          "INVALID: give a ttl",
		"put('Upper', 'k', '')":                                                "INVALID: a collection",
		"put(NULL, 'k', '')":                                                   "INVALID: a collection",
		"put('c', '', '')":                                                     "INVALID: a key",
		"put('c', repeat('k', 1025), '')":                                      "TOO_LARGE: the key",
		"put('c', 'k', NULL)":                                                  "INVALID: the value",
		"put('c', 'k', 'x' || " + big + ")":                                    "TOO_LARGE: the value",
		"put('c', 'k', '', 0)":                                                 "INVALID: versions",
		"delete('c', NULL)":                                                    "INVALID: a key",
		"delete('c', 'k', -1)":                                                 "INVALID: versions",

		"send('bücher.xn--p1ai.', repeat('~', 200), repeat('é', 128), " + big + ", " + fmt.Sprintf(headers, 64) + ", '1 ms')": "",
		"put(repeat('c', 100), repeat('k', 1024), " + big + ", 9223372036854775807, 1)":                                       "",
	} {
		_, err := app.Exec(t.Context(), "BEGIN; SELECT fedrelay."+call)
		refused, _ := errors.AsType[*pgconn.PgError](err)
		if want == "" && err != nil || want != "" &&
			(refused == nil || refused.Code != "22023" || !strings.HasPrefix(refused.Message, want) || app.PgConn().TxStatus() != 'E') {
			t.Errorf("%s: got %v, want %q", call, err, want)
		}
		if _, err := app.Exec(t.Context(), "ROLLBACK"); err != nil {
			t.Fatal(err)
		}
	}
}

func TestOutboxSendsATransactionThatCommitsLate(t *testing.T) {
	outBothWays(t, func(t *testing.T, r *outRig) {
		r.Start()
		slow := *r
		slow.app = r.db.Connect(t, r.db.App)
		slow.exec("BEGIN")
		first := slow.send("b.example", 1, 2)
		quick := r.send("b.example", 3, 50)
		r.awaitLeft(0)
		r.wantDelivered(r.b, quick...)
		second := slow.send("b.example", 51, 52)
		slow.exec("COMMIT")
		r.awaitLeft(0)
		r.wantDelivered(r.b, append(first, second...)...)
	})
}

func TestARefusedRowMovesToFailed(t *testing.T) {
	outBothWays(t, func(t *testing.T, r *outRig) {
		r.Start()
		r.exec(`SELECT fedrelay.send('nobody.example', 'orders', 'lost', 'body', '{"a": "b"}', '1 hour');
			SELECT fedrelay.send('b.example', 'orders', '1', 'one');
			SELECT fedrelay.send('b.example', 'orders', '1', 'another');
			SELECT fedrelay.send('b.example', 'orders', '2', 'two');
			SELECT fedrelay.delete('nothing', 'k');
			SELECT fedrelay.delete('profiles', 'bob');
			SELECT fedrelay.put('profiles', 'bob', 'back');
			SELECT fedrelay.put('profiles', 'carol', 'x', version => 2);
			SELECT fedrelay.put('profiles', 'alice', 'x')`)
		r.db.Exec(t, pgtest.Superuser, `INSERT INTO fedrelay.outbox (tenant, destination, id, mailbox, payload, headers)
			VALUES ('', 'peers/b.example', 'by-hand', 'orders', '', '[1]'), ('', 'peers/b.example', '3', 'orders', '', NULL)`)
		r.awaitLeft(0)
		r.wantFailed("DELETED put profiles bob", "ID_REUSED send b.example 1", "INVALID put profiles carol", "INVALID send b.example by-hand",
			"UNKNOWN_COLLECTION delete nothing k", "UNKNOWN_PEER send nobody.example lost")
		r.want("the row", r.column(`SELECT concat_ws(' ', mailbox, encode(payload, 'escape'), headers, ttl, detail ~ 'fedrelay peer add')
			FROM fedrelay.failed WHERE id = 'lost'`), []string{`orders body {"a": "b"} 01:00:00 t`})
		r.wantDelivered(r.b, "1", "2", "3")
		r.wantRecord("profiles", "alice", "x g1 v1")
	})
}

func TestRowsForAFullPeerWaitAndHoldUpNoOthers(t *testing.T) {
	outBothWays(t, func(t *testing.T, r *outRig) {
		r.a.SetPeer(r.b, "[queue]\nmax_bytes = '4KiB'")
		r.a.Start()
		r.c.Start()
		// The first fits. The second does not, and those behind it would.
		r.exec(`SELECT fedrelay.send('b.example', 'orders', id, repeat('x', 3000)::bytea) FROM unnest('{first,second}'::text[]) id`)
		waiting := r.send("b.example", 1, 9000)
		others := r.send("c.example", 1, 10)
		r.exec(`SELECT fedrelay.put('profiles', 'alice', 'x')`)
		r.awaitLeft(9001)
		r.wantDelivered(r.c, others...)

		r.a.SetPeer(r.b, "")
		r.b.Start()
		r.awaitLeft(0)
		r.wantDelivered(r.b, slices.Concat([]string{"first", "second"}, waiting)...)
		r.wantFailed()
	})
}

func TestEveryLaneGetsItsTurn(t *testing.T) {
	outDirect(t, func(_ *testing.T, r *outRig) {
		r.Start()
		r.exec(`SELECT fedrelay.send(n || '.example', 'orders', 'i', '') FROM generate_series(1, 600) n`)
		r.awaitLeft(0)
		r.want("failed", r.column("SELECT count(DISTINCT to_domain)::text FROM fedrelay.failed"), []string{"600"})
	})
}

func TestRowsForAFullOrRecoveringCollectionWait(t *testing.T) {
	outDirect(t, func(_ *testing.T, r *outRig) {
		r.collection("small", "tombstone-wins", "max_bytes = '1KiB'")
		shared := "policy = 'tombstone-wins'\nwriters = ['a.example', 'b.example']"
		r.a.SetFile("collections/shared.toml", shared)
		r.b.SetFile("collections/shared.toml", shared)
		r.a.Options.Restored = true
		r.a.Start()
		r.exec(`SELECT fedrelay.put('small', 'k', repeat('x', 2000)::bytea);
		SELECT fedrelay.put('small', 'k', 'last');
		SELECT fedrelay.put('shared', 'k', 'x');
		SELECT fedrelay.put('profiles', 'k', 'x')`)
		r.awaitLeft(3)
		r.wantRecord("small", "k", "NOT_FOUND")

		r.collection("small", "tombstone-wins", "")
		r.awaitLeft(1)
		r.b.Start()
		r.awaitLeft(0)
		r.wantRecord("small", "k", "last g1 v2")
		r.wantRecord("shared", "k", "x g1 v1")
		r.wantFailed()
	})
}

func TestOutboxAppliesTheTenantsGrants(t *testing.T) {
	outBothWays(t, func(t *testing.T, r *outRig) {
		r.collection("secrets", "tombstone-wins", "")
		r.Start()
		_, err := r.a.AddTenant(t.Context(), &apiv1.AddTenantRequest{
			OperationId: "add", Name: "shop", Grants: &apiv1.Grants{Send: []string{"b.example"}, Write: []string{"profiles"}},
		})
		r.must(err)
		shop, stranger := *r, *r
		shop.app, stranger.app = r.db.Connect(t, tenantRole(t, r.db, "shop")), r.db.Connect(t, tenantRole(t, r.db, "stranger"))
		shop.send("b.example", 1, 1)
		shop.send("c.example", 2, 2)
		shop.exec(`SELECT fedrelay.put('profiles', 'k', 'x'), fedrelay.put('secrets', 'k', 'x')`)
		stranger.send("b.example", 3, 3)
		shop.awaitLeft(0)
		stranger.awaitLeft(0)
		shop.wantFailed("FORBIDDEN put secrets k", "FORBIDDEN send c.example 2")
		stranger.wantFailed("UNAUTHENTICATED send b.example 3")
		r.wantFailed()
		if got := r.deliveries(r.b); len(got) != 1 || got[0].GetFromTenant() != "shop" {
			t.Errorf("delivered: %v", got)
		}
		r.wantRecord("profiles", "k", "x g1 v1")
		r.wantRecord("secrets", "k", "NOT_FOUND")
	})
}

func TestOutboxPlansReadOnlyWhatTheyReturn(t *testing.T) {
	t.Parallel()
	d := setUp(t, pgtest.Shared(t).Database(t))
	d.Exec(t, pgtest.Superuser, strings.ReplaceAll(bridge.ByIndex, "SET LOCAL", "ALTER ROLE "+d.Relay+" SET")+`;
		ALTER TABLE fedrelay.outbox SET (autovacuum_enabled = off)`)
	d.Exec(t, pgtest.Superuser, "VACUUM ANALYZE fedrelay.outbox")
	d.Exec(t, pgtest.Superuser, `INSERT INTO fedrelay.outbox (tenant, destination, id, mailbox, payload)
		SELECT '', 'peers/' || CASE WHEN n > 99990 THEN 'c' ELSE 'b' END, n, 'orders', '' FROM generate_series(1, 100000) n`)
	// First the planner believes the table to be empty, and then it knows.
	for range 2 {
		const most = 250
		places := []string{"(0,1)", "(7,3)"}
		d.CheckPlan(t, d.Relay, most, bridge.LanesQuery, "~", "", 256)
		d.CheckPlan(t, d.Relay, most, bridge.RowsQuery, []string{"", ""}, []string{"peers/b", "peers/c"}, []int{100, 100}, 1<<20)
		d.CheckPlan(t, d.Relay, most, bridge.HoldsQuery, "", "peers/c", 99000)
		d.CheckPlan(t, d.Relay, most, bridge.FailQuery, places, []string{"A", "B"}, []string{"a", "b"})
		d.CheckPlan(t, d.Relay, most, bridge.DeleteQuery, places)
		d.Exec(t, pgtest.Superuser, "ANALYZE fedrelay.outbox")
	}
}
