package live

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/fedrelay/fedrelay/internal/cli"
	"github.com/fedrelay/fedrelay/internal/lab"
	"github.com/fedrelay/fedrelay/internal/sim/check"
	"github.com/fedrelay/fedrelay/relay/client"
)

var killFor = flag.Duration("for", 0, "start new rounds of kills for this long; the default is one round")

const (
	killsPerRound = 6
	// stepInterval keeps an application from spinning on a relay that is down.
	stepInterval = 20 * time.Millisecond
	// patience bounds each wait. It is far more than a loaded machine needs.
	patience = 2 * time.Minute
)

// TestMain lets this binary stand in for fedrelay.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == "serve" {
		os.Exit(cli.Run(context.Background(), os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
	}
	goleak.VerifyTestMain(m)
}

// Each round has a new federation, so a long run needs no more memory or disk
// than a short one.
func TestKillingRealRelaysBreaksNoPromise(t *testing.T) {
	for start, round := time.Now(), 1; round == 1 || time.Since(start) < *killFor; round++ {
		if !t.Run(fmt.Sprint("round ", round), killRound) {
			return
		}
	}
}

func killRound(t *testing.T) {
	f := newFederation(t)
	for _, link := range f.links {
		link.Set(lab.Conditions{Delay: 2 * time.Millisecond, Loss: 0.03})
	}
	var apps sync.WaitGroup
	load, stop := context.WithCancel(t.Context())
	defer apps.Wait()
	defer stop()
	for _, r := range f.relays {
		for _, step := range f.applications(r) {
			apps.Go(func() {
				for pace := time.Tick(stepInterval); load.Err() == nil; <-pace {
					step()
				}
			})
		}
	}

	for range killsPerRound {
		// Counting work instead of time makes each kill land in the middle of
		// some, however slow the machine.
		f.awaitWork(20 + rand.Int64N(100))
		victims := rand.Perm(len(f.relays))[:1+rand.IntN(3)/2]
		for _, i := range victims {
			f.must(f.relays[i].Kill())
			f.history.Crashed(f.relays[i].Domain)
		}
		if len(victims) == 1 { // The other two go on, and a backlog builds up.
			f.awaitWork(rand.Int64N(20))
		}
		for _, i := range victims {
			f.history.Note(f.relays[i].Domain, "STARTS")
			f.must(f.relays[i].Start(t.Context()))
		}
	}
	stop()
	apps.Wait()
	f.judge()
	t.Logf("%d messages sent, %d deliveries and %d writes", f.sent.Load(), f.delivered.Load(), f.written.Load())
}

// judge heals the links, lets the relays settle, and checks their history.
func (f *federation) judge() {
	f.history.Note("", "HEALED")
	for _, link := range f.links {
		link.Set(lab.Conditions{})
	}
	f.await("the relays drain and converge", f.settled)
	clients := map[string]*client.Client{}
	for _, r := range f.relays {
		clients[r.Domain] = r.Client
	}
	ctx, cancel := context.WithTimeout(f.t.Context(), patience)
	defer cancel()
	f.must(f.history.Audit(ctx, clients))
	for _, v := range f.history.Violations() {
		f.t.Error(v)
	}
	for _, r := range f.relays {
		f.must(r.Stop())
	}
}

// keepEvidence saves what explains a failure where the test's cleanup leaves it.
func keepEvidence(t *testing.T, history *check.History, relays []*lab.Relay) {
	text := history.String()
	for _, r := range relays {
		text += "\nThe log of " + r.Domain + ":\n" + r.Log()
	}
	path := filepath.Join(os.TempDir(), fmt.Sprintf("fedrelay-history-%d.txt", os.Getpid()))
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Error(err)
	}
	t.Log("the history and the relays' logs are in", path)
}
