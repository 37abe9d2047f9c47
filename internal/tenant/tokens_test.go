package tenant_test

import (
	"bytes"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/fedrelay/fedrelay/internal/backup"
	"github.com/fedrelay/fedrelay/internal/host"
	"github.com/fedrelay/fedrelay/internal/keys"
	"github.com/fedrelay/fedrelay/internal/node"
	"github.com/fedrelay/fedrelay/relay/apiv1"
)

func (s *site) whileStopped(fn func()) {
	s.must(s.Close())
	fn()
	s.start()
}

func (s *site) backUp() []byte {
	var file bytes.Buffer
	s.whileStopped(func() { s.must(node.Backup(s.Context(), host.System(), s.dir, &file, slog.New(slog.DiscardHandler))) })
	return file.Bytes()
}

// restore first removes the named directories.
func (s *site) restore(file []byte, lost ...string) {
	s.whileStopped(func() {
		for _, name := range lost {
			s.must(os.RemoveAll(filepath.Join(s.dir, name)))
		}
		source := node.Source{Open: func(string) (io.Reader, error) { return bytes.NewReader(file), nil }}
		_, err := node.Restore(s.Context(), host.System(), s.dir, source, true, slog.New(slog.DiscardHandler))
		s.must(err)
	})
}

func (s *site) rotate(name string) string {
	res, err := s.Client().RotateTenant(s.Context(), &apiv1.RotateTenantRequest{Name: name})
	s.must(err)
	return res.GetToken()
}

func (s *site) validity(tokens ...string) string {
	var valid []bool
	for _, token := range tokens {
		valid = append(valid, s.as(token).valid())
	}
	return fmt.Sprint(valid)
}

func TestNoRestoreBringsATokenBack(t *testing.T) {
	s := newSite(t, "a.example")
	revoked, rotated := s.add("red", nil).token, s.add("blue", nil).token
	older := s.backUp()
	s.revoke("red")
	successor, added := s.rotate("blue"), s.add("green", nil).token
	newer := s.backUp()

	s.restore(older)
	s.same("after a restore", s.validity(revoked, rotated, successor, added), "[false false true true]")

	// With the ledger lost too, red lives on in another history, until the two meet.
	s.restore(older, "data", "ledger")
	s.rotate("red")
	forked := s.rotate("red")
	s.restore(newer)
	s.same("after merging", s.validity(revoked, forked, rotated, successor), "[false false false true]")

	returned := s.add("red", nil).token
	s.restore(newer)
	s.same("after red's return", s.validity(revoked, forked, returned), "[false false true]")
}

func TestRepeatedOperationGivesATokenThatIsStoredNowhere(t *testing.T) {
	s := newSite(t, "a.example")
	req := &apiv1.AddTenantRequest{OperationId: "the-operation", Name: "red"}
	add := func() string {
		res, err := s.Client().AddTenant(t.Context(), req)
		s.must(err)
		return res.GetToken()
	}
	before := s.backUp()
	token := add()
	s.same("repeated", add(), token)

	r, err := backup.NewReader(bytes.NewReader(s.backUp()))
	s.must(err)
	master, err := keys.LoadMaster(host.System(), filepath.Join(s.dir, "keys", "master.key"))
	s.must(err)
	s.must(r.Unlock(master))
	var unsealed []byte
	for item, err := r.Next(); err == nil; item, err = r.Next() {
		unsealed = append(append(unsealed, item.Name...), item.Value...)
	}
	for text, want := range map[string]bool{"tenant token": true, token: false, req.GetOperationId(): false} {
		s.same("stored: "+text, fmt.Sprint(bytes.Contains(unsealed, []byte(text))), fmt.Sprint(want))
	}

	s.restore(before) // This forgets the answer, as a crash just after the effect does.
	other := &apiv1.AddTenantRequest{OperationId: req.GetOperationId(), Name: "red", Grants: &apiv1.Grants{Role: "admin"}}
	s.want("other grants", errorOf(t.Context(), s.Client().AddTenant, other), "ID_REUSED")
	s.same("repeated after a restore", add(), token)
	s.revoke("red")
	s.want("repeated after a revocation", errorOf(t.Context(), s.Client().AddTenant, req), "ID_REUSED")
	s.same("valid", s.validity(token), "[false]")
}

func TestOverlappingPatternsAreRefused(t *testing.T) {
	s := newSite(t, "a.example")
	s.add("red", &apiv1.Grants{Fetch: list("red/* red/x exact")})
	for pattern, want := range map[string]string{
		"*": "ALREADY_EXISTS", "r*": "ALREADY_EXISTS", "red/*": "ALREADY_EXISTS", "red/": "ALREADY_EXISTS", "red/y*": "ALREADY_EXISTS",
		"exact": "ALREADY_EXISTS", "exact*": "ALREADY_EXISTS", "red": "", "red0*": "", "exac": "", "exactly*": "", "": "INVALID",
	} {
		req := &apiv1.AddTenantRequest{Name: "blue", Replace: true, Grants: &apiv1.Grants{Fetch: []string{pattern}}}
		s.want(pattern, errorOf(t.Context(), s.Client().AddTenant, req), want)
	}
}

// poll starts a long Fetch, and returns once the relay is at work on it.
func (a app) poll(b *site, mailbox string) <-chan string {
	b.deliver(mailbox)
	_, receipts := a.fetch(mailbox)
	result := make(chan string, 1)
	go func() {
		res, err := a.Fetch(a.site.Context(), &apiv1.FetchRequest{Mailbox: "*", Ack: receipts, Wait: durationpb.New(time.Minute)})
		text := fmt.Sprint(err)
		for _, d := range res.GetDeliveries() {
			text += " " + d.GetMailbox()
		}
		result <- text
	}()
	a.site.eventually("its receipts are acknowledged", func() bool { return a.site.peer().GetInbox() == 0 })
	return result
}

func TestLongPollsFollowChangesOfTenants(t *testing.T) {
	a, b := linkedPair(t)
	admins := a.admin().poll(b, "red/1")
	red := a.add("red", &apiv1.Grants{Fetch: list("red/*")})
	reds := red.poll(b, "red/1")
	a.rotate("red")
	if got := <-reds; !strings.Contains(got, "UNAUTHENTICATED") {
		t.Errorf("the poll of a replaced token: %s", got)
	}
	b.deliver("red/2 other")
	a.same("a poll from before red's claim", <-admins, "<nil> other")

	a.revoke("red")
	left, _ := a.admin().fetch("red/*")
	a.same("left to the admin", left, "red/2")
}

func TestQuotaLeavesRoomForOthers(t *testing.T) {
	a, b := newSite(t, "a.example"), newSite(t, "b.example")
	a.trust(b, false, "\n[queue]\nmax_messages = 10\nmax_bytes = 10000\n")
	red, blue := a.add("red", &apiv1.Grants{Send: list("*")}), a.add("blue", &apiv1.Grants{Send: list("*"), QuotaPercent: 20})
	a.want("within half", red.send("b.example", "x", "", "1", "2", "3"), "")
	a.want("past half", red.send("b.example", "y", "", "4", "5", "6"), "QUEUE_FULL")
	a.want("half", red.send("b.example", "y", "", "4", "5"), "")
	a.want("a repeat", red.send("b.example", "y", "", "4", "5"), "")
	a.want("never fits", blue.send("b.example", "x", strings.Repeat("x", 2000), "1"), "TOO_LARGE")
	a.want("blue", blue.send("b.example", "x", strings.Repeat("x", 1500), "1"), "")
	a.want("past its bytes", blue.send("b.example", "x", strings.Repeat("x", 500), "2"), "QUEUE_FULL")

	a.whileStopped(func() {})
	red = a.as(red.token)
	a.want("after a restart", red.send("b.example", "z", "", "6"), "QUEUE_FULL")
	a.want("the admin", a.admin().send("b.example", "x", "", "1", "2", "3", "4"), "")

	b.trust(a, true, "")
	a.eventually("drained", func() bool { return a.peer().GetQueued() == 0 })
	a.want("after draining", red.send("b.example", "z", "", "6", "7", "8", "9", "10"), "")
}
