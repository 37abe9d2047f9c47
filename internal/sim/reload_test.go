package sim

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/fedrelay/fedrelay/relay/apiv1"
)

func (r *Relay) settings() string {
	res, err := r.GetConfig(context.Background(), &apiv1.GetConfigRequest{})
	r.world.must(err)
	var b strings.Builder
	for _, s := range res.GetSettings() {
		fmt.Fprintln(&b, s.GetSubject(), s.GetKey(), s.GetValue(), s.GetOrigin())
	}
	return b.String()
}

func TestBrokenFileLeavesAllOfTheOldConfigurationInForce(t *testing.T) {
	for _, c := range []struct{ file, text, where string }{
		{"relay.toml", "domain = 'a.example'\nlisten = 7443\n", "relay.toml:2: listen"},
		{"relay.toml", "domain = 'z.example'\n", "relay.toml:1: domain"},
		{"relay.toml", "domain = 'a.example'\n[link_tls]\ncert = 'no'\nkey = 'no'\n", "relay.toml:3: link_tls"},
		{"peers/d.example.toml", "domain = 'd.example'\nkeys = []\n[queue]\nttl = 7d\n", "d.example.toml:4: ttl"},
		{"peers/d.example.toml", "domain = 'd.example'\nca = 'no.pem'\n", "d.example.toml:2: ca"},
		{"collections/c.toml", "policy = 'domain-merge'\nmerge = 'mine'\nwriters = ['a.example']\n", "collections/c.toml"},
		{"keys/identity.key", "-----BEGIN PRIVATE KEY-----\nMC4C", "identity.key is cut short"},
	} {
		Run(t, func(w *World) {
			a, b := pair(w, "", "")
			before := a.settings()
			sound, _ := a.Host().ReadFile(Dir + "/" + c.file)
			// Sound changes that come with it must not apply either.
			a.overwrite("peers/b.example.toml", "domain = 'b.example'\nkeys = []\n")
			a.overwrite("collections/new.toml", "policy = 'append-only'\nwriters = ['a.example', 'z.example']\n")
			a.overwrite(c.file, c.text)
			_, err := a.Reload(context.Background(), &apiv1.ReloadRequest{})
			mentions(w, []string{fmt.Sprint(err)}, "INVALID", c.where)
			mentions(w, a.said("config"), "reload was refused", c.where)
			same(w, "settings", a.settings(), before)
			same(w, "collections", len(a.Status().GetCollections()), 0)
			a.exchange(b, "still")

			if sound == nil {
				a.Remove(c.file)
			} else {
				a.SetFile(c.file, string(sound))
			}
			same(w, "problems", len(a.said("config")), 0)
			same(w, "collections", len(a.Status().GetCollections()), 1)
		})
	}
}

type smallDisk struct{ vfs.FS }

func (smallDisk) GetDiskUsage(string) (vfs.DiskUsage, error) {
	return vfs.DiskUsage{AvailBytes: 1 << 30}, nil
}

func TestReloadAppliesLimitsAndTouchesNoOtherLink(t *testing.T) {
	Run(t, func(w *World) {
		rs := w.Federation("", "a.example", "b.example", "c.example")
		a, b, c := rs[0], rs[1], rs[2]
		a.WrapFS = func(fs vfs.FS) vfs.FS { return smallDisk{fs} }
		w.Start()
		a.exchange(b, "before")
		time.Sleep(time.Second)
		logged := len(w.Log())

		a.overwrite("relay.toml", "domain = 'a.example'\nlisten = ':1'\nadvertise = 'a.example'\nstorage.min_free = '2GiB'\n"+
			"defaults.inbound.mailboxes = ['box', '"+Secret+"']\n")
		w.must(a.Disk().Remove(Dir + "/peers/c.example.toml"))
		res, err := a.Reload(context.Background(), &apiv1.ReloadRequest{})
		w.must(err)
		same(w, "changes", len(res.GetChanges()), 3)
		same(w, "needs a restart", res.GetNeedsRestart()[0].GetKey(), "listen")
		mentions(w, a.said("config"), "listen", "restart")
		mentions(w, []string{a.settings()}, `relay listen ":7443"`, `relay storage.min_free "2GiB" /relay/relay.toml:4`)
		_, err = a.Send(context.Background(), letters(b, "box", "refused"))
		mentions(w, []string{fmt.Sprint(err)}, "DISK_FULL")

		a.SetFile("relay.toml", "domain = 'a.example'\ndefaults.inbound.mailboxes = ['box']\n")
		same(w, "problems", len(a.said("config")), 0)
		a.exchange(b, "after")
		b.send(a, "other", "forbidden")
		w.Eventually("the new default refuses it", func() bool { return b.Peer(a).GetDeadLetters() == 1 })
		same(w, "the removed peer is linked", c.Peer(a).GetState() == "connected", false)
		same(w, "links made", bytes.Count(w.Log()[logged:], []byte("link up")), 0)
	})
}
