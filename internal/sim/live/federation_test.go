package live

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/fedrelay/fedrelay/internal/lab"
	"github.com/fedrelay/fedrelay/internal/sim/check"
	"github.com/fedrelay/fedrelay/relay/apiv1"
)

// quickRetries spends a round on work instead of on backoff.
const quickRetries = "\n[defaults.retry]\ninitial = '20ms'\nmax = '200ms'\n"

// federation is three relay processes, each linked to the others by a proxy.
type federation struct {
	t           *testing.T
	relays      []*lab.Relay
	links       []*lab.Link
	collections map[string]check.Collection
	history     *check.History

	sent, delivered, written atomic.Int64
}

func newFederation(t *testing.T) *federation {
	domains := []string{"a.example", "b.example", "c.example"}
	f := &federation{t: t, collections: map[string]check.Collection{
		"shared": {Policy: "tombstone-wins", Writers: domains},
		"owned":  {Policy: "last-writer-wins", Writers: domains[:2], Readers: domains[2:], Owned: true},
	}}
	settings := check.Defaults()
	settings.Collections = f.collections
	f.history = check.New(settings)

	l, err := lab.New(t.TempDir())
	f.must(err)
	t.Cleanup(func() {
		if t.Failed() {
			keepEvidence(t, f.history, f.relays)
		}
		f.must(l.Close())
	})
	self, err := os.Executable()
	f.must(err)
	for _, domain := range domains {
		r, err := l.NewRelay([]string{self}, domain)
		f.must(err)
		for _, other := range f.relays {
			link, err := l.JoinThrough(r, other, lab.Conditions{})
			f.must(err)
			f.links = append(f.links, link)
		}
		f.relays = append(f.relays, r)
		f.configure(r)
	}
	for _, r := range f.relays {
		f.must(r.Start(t.Context()))
	}
	return f
}

func (f *federation) configure(r *lab.Relay) {
	path := filepath.Join(r.Dir, "relay.toml")
	text, err := os.ReadFile(path)
	f.must(err)
	f.must(os.WriteFile(path, append(text, quickRetries...), 0o600))
	list := func(items []string) string { return strings.ReplaceAll(fmt.Sprintf("%q", items), " ", ", ") }
	for name, c := range f.collections {
		f.must(os.WriteFile(filepath.Join(r.Dir, "collections", name+".toml"), fmt.Appendf(nil,
			"policy = %q\nwriters = %s\nreaders = %s\nowned = %t\nallow_recreate = true\n", c.Policy, list(c.Writers), list(c.Readers), c.Owned), 0o600))
	}
}

func (f *federation) must(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

// await polls, as another process gives no signal to wait for.
func (f *federation) await(what string, done func() bool) {
	f.t.Helper()
	poll := time.NewTicker(5 * time.Millisecond)
	defer poll.Stop()
	for start := time.Now(); !done(); <-poll.C {
		if time.Since(start) > patience {
			f.t.Fatalf("not within %v: %s", patience, what)
		}
	}
}

// awaitWork waits for n more deliveries, and a few writes.
func (f *federation) awaitWork(n int64) {
	f.t.Helper()
	delivered, written := f.delivered.Load()+n, f.written.Load()+n/10
	f.await("messages and writes get through", func() bool { return f.delivered.Load() >= delivered && f.written.Load() >= written })
}

// settled takes what has arrived, and reports whether nothing is left to do. It
// judges nothing and mends nothing: that is for the audit.
func (f *federation) settled() bool {
	ctx, cancel := context.WithTimeout(f.t.Context(), patience)
	defer cancel()
	busy := func(count func(*apiv1.PeerStatus) uint64) bool {
		return slices.ContainsFunc(f.relays, func(r *lab.Relay) bool {
			status, err := r.Client.Status(ctx, &apiv1.StatusRequest{})
			f.must(err)
			return slices.ContainsFunc(status.GetPeers(), func(p *apiv1.PeerStatus) bool { return count(p) > 0 }) ||
				slices.ContainsFunc(status.GetCollections(), func(c *apiv1.CollectionStatus) bool {
					return slices.ContainsFunc(c.GetMembers(), func(m *apiv1.MemberStatus) bool { return m.GetState() != "connected" || m.GetLag() > 0 })
				})
		})
	}
	for _, r := range f.relays {
		for receipts, _ := f.fetch(r, nil, 0); len(receipts) > 0; {
			receipts, _ = f.fetch(r, receipts, 0)
		}
	}
	// Messages move from queues to mailboxes, so the mailboxes are looked at second.
	return !busy((*apiv1.PeerStatus).GetQueued) && !busy((*apiv1.PeerStatus).GetInbox)
}
