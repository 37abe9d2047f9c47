package sim

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/fedrelay/fedrelay/internal/host"
	"github.com/fedrelay/fedrelay/internal/kv"
	"github.com/fedrelay/fedrelay/internal/node"
	"github.com/fedrelay/fedrelay/relay/apiv1"
	"github.com/fedrelay/fedrelay/relay/apiv1/apiv1connect"
)

// administer calls the relay whether it runs or not.
func (r *Relay) administer(call func(apiv1connect.AdminServiceClient) error) {
	r.world.T.Helper()
	if r.Running() {
		r.world.must(call(r.Client))
		return
	}
	r.world.must(r.Exec(func(h host.Host) error {
		s, err := node.OpenStopped(h, Dir, r.Options.Log)
		if err != nil {
			return err
		}
		return errors.Join(call(s.API()), s.Close())
	}))
}

// audited returns a line for each entry of the audit log.
func (r *Relay) audited() (lines []string) {
	r.world.T.Helper()
	r.administer(func(api apiv1connect.AdminServiceClient) error {
		res, err := api.ListAudit(context.Background(), &apiv1.ListAuditRequest{})
		for _, e := range res.GetEntries() {
			lines = append(lines, strings.TrimSpace(fmt.Sprint(e.GetActor(), " ", e.GetAction(), " ", e.GetDetail())))
		}
		return err
	})
	return lines
}

func (r *Relay) verifyAudit(req *apiv1.VerifyAuditRequest) (res *apiv1.VerifyAuditResponse) {
	r.world.T.Helper()
	r.administer(func(api apiv1connect.AdminServiceClient) (err error) {
		res, err = api.VerifyAudit(context.Background(), req)
		return err
	})
	return res
}

// expectAudit takes a part of the text of each finding.
func (r *Relay) expectAudit(intact bool, findings ...string) {
	r.world.T.Helper()
	res := r.verifyAudit(&apiv1.VerifyAuditRequest{})
	if res.GetIntact() != intact || !slices.EqualFunc(res.GetFindings(), findings, func(f *apiv1.AuditFinding, want string) bool {
		return strings.Contains(f.GetText(), want)
	}) {
		r.world.T.Fatalf("got %v, want intact %v and %q, in:\n%s", res, intact, findings, strings.Join(r.audited(), "\n"))
	}
}

// act makes one entry in the audit log.
func (r *Relay) act(tenant string) {
	r.world.T.Helper()
	_, err := r.AddTenant(context.Background(), &apiv1.AddTenantRequest{Name: tenant, Grants: &apiv1.Grants{Role: "monitor"}})
	r.world.must(err)
}

func TestAuditLogHasEachActionAndNoUserContent(t *testing.T) {
	Run(t, func(w *World) {
		a, b := pair(w, "", "")
		ctx, before := context.Background(), len(a.audited())
		for _, req := range []*apiv1.PurgeQueueRequest{
			{Domain: b.Domain, DryRun: true},
			{Domain: "B.example.", OperationId: Secret, Filter: &apiv1.MessageFilter{Mailbox: "s3cr3t"}},
			{Domain: "B.example.", OperationId: Secret, Filter: &apiv1.MessageFilter{Mailbox: "s3cr3t"}},
			{Domain: "a s3cr3t by mistake"},
		} {
			_, _ = a.PurgeQueue(ctx, req)
		}
		for _, content := range []bool{false, true} {
			_, err := a.PeekQueue(ctx, &apiv1.PeekQueueRequest{Domain: b.Domain, Content: content})
			w.must(err)
		}
		_, err := a.AddTenant(ctx, &apiv1.AddTenantRequest{Name: "app", Grants: &apiv1.Grants{Role: "application", Send: []string{b.Domain}, Fetch: []string{"s3cr3t*"}}})
		w.must(err)
		a.SetPeer(b, "[inbound]\nmailboxes = ['s3cr3t']")
		a.Stop()
		a.backUp()
		a.SetPeer(b, "[inbound]\nmailboxes = ['s3cr3t']\n[queue]\nttl = '1h'")
		a.SetFile("keys/admin.token", "another-token-than-the-first-one")
		a.Start()
		_, err = a.RemovePeer(ctx, &apiv1.RemovePeerRequest{Domain: b.Domain})
		w.must(err)
		a.Stop()
		a.Start()

		same(w, "the log", strings.Join(a.audited()[before:], "\n"), fmt.Sprintf(`admin PurgeQueue domain=b.example filter.mailbox=(withheld)
admin PurgeQueue domain=(withheld)
admin Failed entry %d, PurgeQueue: INVALID
admin PeekQueue domain=b.example content=true
admin AddTenant name=app grants.role=application grants.send=b.example grants.fetch=(withheld)
(process) Reload
(process) Configure peers/b.example changed: inbound.mailboxes
(command) Backup
(relay) Configure keys changed: admin_token
(relay) Configure peers/b.example changed: queue.ttl
admin RemovePeer domain=b.example
admin Configure peers/b.example removed`, before+2))
		a.expectAudit(true)
	})
}

// dropRow deletes a row, as someone could who has the files and no key.
func (r *Relay) dropRow(store string, key []byte) {
	r.world.T.Helper()
	db, err := pebble.Open(Dir+"/"+store, &pebble.Options{FS: r.disk, ErrorIfNotExists: true, Logger: silent{}})
	r.world.must(err)
	r.world.must(errors.Join(db.Delete(key, pebble.Sync), db.Close()))
}

type silent struct{ pebble.Logger }

func (silent) Infof(string, ...any) {}

func TestAuditVerifyFindsWhatWasDoneToTheFiles(t *testing.T) {
	drop := func(number uint64) func(*Relay, *vfs.MemFS) {
		return func(a *Relay, _ *vfs.MemFS) { a.dropRow("data/local", kv.Key("u", number)) }
	}
	for want, spoil := range map[string]func(a *Relay, old *vfs.MemFS){
		"entry 1 is cut out":          drop(1),
		"entry 3 is cut out":          drop(3),
		"entry 5 is cut out":          drop(5),
		"entries 4 to 5 are missing":  func(a *Relay, old *vfs.MemFS) { a.PutBack(old, "data") },
		"entries 1 to 5 are missing":  func(a *Relay, _ *vfs.MemFS) { a.Remove("data/local") },
		"entries after 5 may be miss": func(a *Relay, _ *vfs.MemFS) { a.dropRow("ledger/marks", kv.Key(kv.AuditMarkRow)) },
	} {
		t.Run(want, func(t *testing.T) {
			Run(t, func(w *World) {
				a := w.NewRelay("a.example")
				a.Start()
				a.act("one")
				old := a.Snapshot()
				a.act("two")
				a.act("three")
				a.Stop()
				a.expectAudit(true)
				spoil(a, old)
				a.expectAudit(false, want)

				// Neither later entries nor a restore make it look whole again.
				a.Start()
				a.act("four")
				a.expectAudit(false, want)
				backup := a.backUp()
				a.Stop()
				a.mustRestore(backup)
				a.expectAudit(false, want)
				found := a.verifyAudit(&apiv1.VerifyAuditRequest{}).GetFindings()[0].GetNumber()
				same(w, "passing over it", a.verifyAudit(&apiv1.VerifyAuditRequest{After: found}).GetIntact(), true)
			})
		})
	}
}

func TestRestoreKeepsTheAuditLogOrSaysWhatItLost(t *testing.T) {
	Run(t, func(w *World) {
		a := w.NewRelay("a.example")
		a.Start()
		file := a.backUp()
		a.act("since")
		a.Stop()
		before := a.audited()
		a.mustRestore(file)
		same(w, "the entries since the backup", slices.Equal(a.audited()[:len(before)], before), true)
		mentions(w, a.audited()[len(before):], "(command) Restore created=2000-01-01T")
		a.expectAudit(true)

		a.Remove("data")
		a.mustRestore(file)
		a.Start()
		const lost = "entries 4 to 5 are missing, which the ledger has marked, because of the Restore"
		a.expectAudit(true, lost)

		a.Stop()
		a.Remove("ledger")
		_, err := node.RebuildLedger(context.Background(), a.Host(), Dir, a.Options.Log)
		w.must(err)
		a.expectAudit(true, lost, "because of the RebuildLedger")
	})
}

func TestOnlyAHeadKeptElsewhereShowsAWholeRollback(t *testing.T) {
	Run(t, func(w *World) {
		a := w.NewRelay("a.example")
		a.Start()
		old := a.Snapshot()
		a.act("hidden")
		kept := &apiv1.VerifyAuditRequest{Head: a.verifyAudit(&apiv1.VerifyAuditRequest{}).GetHead()}
		a.act("later")
		same(w, "with the head", a.verifyAudit(kept).GetIntact(), true)
		a.Stop()
		a.PutBack(old, "data", "ledger")
		a.Start()
		a.act("instead")
		a.expectAudit(true)
		same(w, "with the head, after the rollback", a.verifyAudit(kept).GetIntact(), false)
	})
}

func TestCrashLeavesNoActionUnauditedAndNoFalseAlarm(t *testing.T) {
	for crashAt, done := 1, false; !done; crashAt++ {
		Run(t, func(w *World) {
			a := w.NewRelay("a.example")
			var left atomic.Int64
			a.OnWrite = func(p *Process, _ Write) error {
				if left.Add(-1) == 0 {
					p.Crash(PowerCut)
				}
				return nil
			}
			a.Start()
			left.Store(int64(crashAt))
			_, err := a.AddTenant(context.Background(), &apiv1.AddTenantRequest{Name: "app", Grants: &apiv1.Grants{Role: "monitor"}})
			done = err == nil || t.Failed()
			left.Store(0)
			a.Kill()
			a.Start()
			a.expectAudit(true)
			res, err := a.ListTenants(context.Background(), &apiv1.ListTenantsRequest{})
			w.must(err)
			if slices.ContainsFunc(res.GetTenants(), func(t *apiv1.Tenant) bool { return t.GetName() == "app" }) {
				mentions(w, []string{strings.Join(a.audited(), "\n")}, "AddTenant name=app")
			}
		})
	}
}
