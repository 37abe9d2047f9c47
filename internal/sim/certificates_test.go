package sim

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/fedrelay/fedrelay/relay/apiv1"
)

const ninetyDays = 90 * 24 * time.Hour

// overwrite writes a file, and does not reload.
func (r *Relay) overwrite(name, text string) {
	r.world.T.Helper()
	r.world.must(r.Host().WriteFile(Dir+"/"+name, []byte(text), 0o600))
}

// certify gives the relay a certificate for links, for its own domain unless
// names are given.
func (r *Relay) certify(ca *Authority, names ...string) {
	if len(names) == 0 {
		names = []string{r.Domain}
	}
	chain, key := ca.Issue(ninetyDays, names...)
	r.overwrite("link.crt", chain)
	r.overwrite("link.key", key)
	if settings := r.readFile("relay.toml"); !strings.Contains(settings, "link_tls") {
		r.SetFile("relay.toml", settings+"link_tls = { cert = 'link.crt', key = 'link.key' }\n")
	}
}

// trustBy writes a peer file that names an authority.
func (r *Relay) trustBy(ca *Authority, other *Relay, dials bool) {
	text := fmt.Sprintf("domain = %q\nca = '%[1]s.pem'\n", other.Domain)
	if dials {
		text += fmt.Sprintf("addresses = [%q]\n", other.Domain)
	}
	r.overwrite(other.Domain+".pem", ca.Root)
	r.SetFile("peers/"+other.Domain+".toml", text)
}

// pin writes a peer file with the keys that are on the other's card now.
func (r *Relay) pin(other *Relay, dials bool) {
	card := other.Card()
	if !dials {
		card.Addresses = nil
	}
	r.SetCard(card, "")
}

// linkKey returns the key that a peer showed on its link.
func (r *Relay) linkKey(of *Relay) string {
	r.awaitState(of, "connected")
	res, err := r.GetPeer(context.Background(), &apiv1.GetPeerRequest{Domain: of.Domain})
	r.world.must(err)
	return res.GetLinks()[0].GetKey()
}

func (r *Relay) exchange(with *Relay, id string) {
	r.world.T.Helper()
	r.send(with, "box", id)
	with.expect("box", id)
	with.send(r, "box", id)
	r.expect("box", id)
}

func (r *Relay) restart() {
	r.Stop()
	r.Start()
}

// eitherDials runs a test once with each side as the only one that dials.
func eitherDials(t *testing.T, test func(w *World, a, b *Relay, aDials bool)) {
	for _, aDials := range []bool{true, false} {
		t.Run(fmt.Sprint("a dials ", aDials), func(t *testing.T) {
			Run(t, func(w *World) { test(w, w.NewRelay("a.example"), w.NewRelay("b.example"), aDials) })
		})
	}
}

func TestEachPeerIsShownTheCredentialThatItExpects(t *testing.T) {
	eitherDials(t, func(w *World, a, b *Relay, aDials bool) {
		ca := NewAuthority(w.T)
		pinned, lopsided := w.NewRelay("c.example"), w.NewRelay("d.example")
		a.certify(ca)
		b.certify(ca, "c.example", "b.example") // Its first name is another peer's.
		a.trustBy(ca, b, aDials)
		b.trustBy(ca, a, !aDials)
		a.pin(pinned, aDials)
		pinned.pin(a, !aDials)
		a.pin(lopsided, aDials)
		lopsided.trustBy(ca, a, !aDials)
		w.Start()
		for _, other := range []*Relay{b, pinned, lopsided} {
			a.exchange(other, other.Domain)
			same(w, "failures", a.Peer(other).GetFailures()+other.Peer(a).GetFailures(), 0)
			same(w, "problems", len(other.Status().GetProblems()), 0)
			check, err := a.CheckPeer(context.Background(), &apiv1.CheckPeerRequest{Domain: other.Domain})
			w.must(err)
			same(w, "peer check", check.GetOk(), true)
		}
		same(w, "problems", len(a.Status().GetProblems()), 0)
	})
}

func TestCertificateThatDoesNotProveThePeerIsRefused(t *testing.T) {
	for why, spoil := range map[string]func(w *World, ca *Authority, a, b *Relay){
		"has no valid chain to": func(w *World, _ *Authority, _, b *Relay) { b.certify(NewAuthority(w.T)) },
		"is valid only from":    func(_ *World, _ *Authority, a, _ *Relay) { a.Jump(ninetyDays + time.Hour) },
		"[link_tls]": func(_ *World, _ *Authority, _, b *Relay) {
			b.SetFile("relay.toml", "domain = 'b.example'\n")
		},
	} {
		t.Run(why, func(t *testing.T) {
			eitherDials(t, func(w *World, a, b *Relay, aDials bool) {
				ca := NewAuthority(w.T)
				b.certify(ca)
				a.trustBy(ca, b, aDials)
				b.pin(a, !aDials)
				spoil(w, ca, a, b)
				w.Start()
				time.Sleep(5 * time.Second)
				same(w, "connected", a.Peer(b).GetState() == "connected", false)
				mentions(w, a.Incidents("credential", "peers/b.example"), why)
			})
		})
	}
}

func TestCertificateForAnotherDomainProvesNothing(t *testing.T) {
	Run(t, func(w *World) {
		ca, a, b, c := NewAuthority(w.T), w.NewRelay("a.example"), w.NewRelay("b.example"), w.NewRelay("c.example")
		c.certify(ca)
		c.pin(a, false)
		a.trustBy(ca, b, false)
		a.SetFile("peers/b.example.toml", a.readFile("peers/b.example.toml")+"addresses = ['c.example']\n")
		a.Start()
		c.Start()
		time.Sleep(5 * time.Second)
		mentions(w, []string{a.Peer(b).GetLastError()}, "is not for b.example")

		c.Stop()
		c.certify(ca, "b.example")
		mentions(w, []string{fmt.Sprint(c.TryStart())}, "relay.toml:4: link_tls", "not for this relay's domain")
	})
}

func TestRenewedCertificateIsUsedWithoutARestart(t *testing.T) {
	eitherDials(t, func(w *World, a, b *Relay, aDials bool) {
		ca := NewAuthority(w.T)
		a.certify(ca)
		b.certify(ca)
		a.trustBy(ca, b, aDials)
		b.trustBy(ca, a, !aDials)
		w.Start()
		a.exchange(b, "first")
		old := b.linkKey(a)
		trouble := func() []string { return a.Incidents("credential", "keys/link_tls") }
		same(w, "incidents", len(trouble()), 0)
		a.Jump(ninetyDays - time.Hour)
		mentions(w, trouble(), "expires soon")
		a.Jump(2 * time.Hour)
		mentions(w, trouble(), "expired at")
		a.reload()
		same(w, "a link outlasts its certificate", a.Peer(b).GetState(), "connected")
		a.Jump(-ninetyDays - time.Hour)

		chain, key := ca.Issue(ninetyDays, a.Domain)
		for _, step := range [][3]string{
			{"link.crt", "", "holds no certificate"},
			{"link.crt", chain, "does not hold the key"},
			{"link.crt", chain[:len(chain)-100], "cut short"},
			{"link.key", key, "cut short"},
		} {
			a.overwrite(step[0], step[1])
			b.restart()
			same(w, "the key while half renewed", b.linkKey(a), old)
			mentions(w, trouble(), step[2], "previous certificate stays in use")
		}
		a.overwrite("link.crt", chain)
		b.restart()
		same(w, "the old key is still shown", b.linkKey(a) == old, false)
		same(w, "incidents", len(trouble()), 0)

		// The authority's file is read again too.
		next := NewAuthority(w.T)
		a.overwrite("b.example.pem", next.Root)
		b.certify(next)
		b.restart()
		a.exchange(b, "renewed")
	})
}

func TestTakingOutARootEndsTheLinksThatRestOnIt(t *testing.T) {
	eitherDials(t, func(w *World, a, b *Relay, aDials bool) {
		ca := NewAuthority(w.T)
		b.certify(ca)
		a.trustBy(ca, b, aDials)
		b.pin(a, !aDials)
		w.Start()
		a.exchange(b, "before")
		a.SetFile("b.example.pem", NewAuthority(w.T).Root)
		w.Within(100*time.Millisecond, "the link ends", func() bool { return b.Peer(a).GetState() != "connected" })
		a.SetFile("b.example.pem", ca.Root)
		a.exchange(b, "after")
	})
}

func TestBackupHoldsWhatCAModeNeeds(t *testing.T) {
	Run(t, func(w *World) {
		ca, a, b := NewAuthority(w.T), w.NewRelay("a.example"), w.NewRelay("b.example")
		w.Start()
		a.certify(ca)
		b.certify(ca)
		a.trustBy(ca, b, true)
		b.trustBy(ca, a, true)
		file := a.backUp()
		a.Stop()
		a.Remove("relay.toml", "peers", "data", "ledger", "link.crt", "link.key", "b.example.pem")
		a.mustRestore(file)
		a.Start()
		a.exchange(b, "restored")
	})
}
