package bridge

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/fedrelay/fedrelay/internal/incident"
	"github.com/fedrelay/fedrelay/internal/refusal"
	"github.com/fedrelay/fedrelay/internal/tenant"
	"github.com/fedrelay/fedrelay/relay/apiv1"
)

// mirrorBatch bounds the rows that a transaction writes. Changes also stop at about 3 MiB.
const mirrorBatch = 5000

// mirror keeps fedrelay.records. It takes the collections in turn, a batch each,
// so it needs one connection and one batch's memory however many there are.
type mirror struct {
	*Bridge
	// places is fedrelay.mirrors as last seen. The database has the say: it may
	// have been restored since.
	places map[string]place
	// behindSince is zero while there is nothing to do.
	behindSince time.Time
}

// progress is what a collection's turn came to.
type progress int

const (
	moved   progress = iota // There may be more to do.
	level                   // It can wait for a change.
	stalled                 // The relay cannot show it now.
)

func (m *mirror) run(ctx context.Context) error {
	ctx = tenant.With(ctx, m.Tenants.Default())
	for ctx.Err() == nil {
		if err := m.survey(ctx); err != nil {
			return err
		}
		for until := time.Now().Add(checkEvery); time.Now().Before(until) && ctx.Err() == nil; {
			if err := m.round(ctx, until); errors.Is(err, errMoved) {
				break
			} else if err != nil {
				return err
			}
		}
	}
	return ctx.Err()
}

// round gives each collection a turn. If none had anything to do, it waits until one may.
func (m *mirror) round(ctx context.Context, until time.Time) error {
	start := time.Now()
	var turns [stalled + 1][]string
	for _, name := range m.Collections {
		p, err := m.advance(ctx, name)
		if err != nil {
			return err
		}
		turns[p] = append(turns[p], name)
	}
	for name := range m.places {
		if !slices.Contains(m.Collections, name) {
			if err := m.drop(ctx, name); err != nil {
				return err
			}
			turns[moved] = append(turns[moved], name)
		}
	}
	if len(turns[moved])+len(turns[stalled]) == 0 {
		m.behindSince = time.Time{}
		m.health.behind("mirror", 0)
	} else {
		m.behindSince = cmp.Or(m.behindSince, start)
		m.health.behind("mirror", time.Since(m.behindSince))
	}
	if len(turns[moved]) == 0 {
		m.await(ctx, turns[level], until)
	}
	return nil
}

// advance does a collection's next batch.
func (m *mirror) advance(ctx context.Context, name string) (progress, error) {
	at, mirrored := m.places[name]
	anew := at.Cursor == ""
	page, err := m.changes(ctx, name, at.Cursor, mirrorBatch, 0)
	if reason := refusal.ReasonOf(err); reason == refusal.CursorLost || reason == refusal.Invalid {
		anew = true
		page, err = m.changes(ctx, name, "", mirrorBatch, 0)
	}
	trouble := incident.ID{Kind: incident.Replication, Subject: "postgres/records/" + name}
	switch reason := refusal.ReasonOf(err); {
	case reason == refusal.UnknownCollection && mirrored:
		// No deletion would reach its rows any more.
		return moved, m.drop(ctx, name)
	case reason == refusal.UnknownCollection:
		m.Incidents.Set(trouble, `the relay has no such collection; add it with "fedrelay collection add", or take it out of postgres.collections`)
		return stalled, nil
	case reason != "":
		m.Incidents.Set(trouble, fmt.Sprintf("its rows in fedrelay.records stay as they are while the collection cannot be read (%s); see to collection %s", reason, name))
		return stalled, nil
	case err != nil:
		return stalled, err
	}
	m.Incidents.Clear(trouble)
	if !anew && !at.Sweeping && page.GetCursor() == at.Cursor {
		return level, nil
	}
	// Rows are swept only when the whole feed has been read, so that those which are to
	// stay are never missing. Under steady writes no page would be empty by itself.
	var atEnd bool
	if anew || at.Sweeping {
		next, err := m.changes(ctx, name, page.GetCursor(), 1, 0)
		atEnd = err == nil && len(next.GetChanges()) == 0
	}
	unfit, err := m.apply(ctx, name, page, anew, atEnd)
	if len(unfit) > 0 && err == nil {
		m.Log.Warn("records left out of fedrelay.records: PostgreSQL cannot hold a character in their keys", "collection", name, "records", len(unfit))
		m.Incidents.Raise(incident.ID{Kind: incident.Replication, Subject: "postgres/keys/" + name},
			`fedrelay.records lacks records whose keys have a character that PostgreSQL cannot hold, such as NUL; read them through the API, or find them with "fedrelay list"`)
	}
	return moved, err
}

// await returns when one of the collections may have changed, or at a time.
func (m *mirror) await(ctx context.Context, names []string, until time.Time) {
	var watching sync.WaitGroup
	defer watching.Wait()
	ctx, wake := context.WithDeadline(ctx, until)
	defer wake()
	for _, name := range names {
		watching.Go(func() {
			defer wake()
			_, _ = m.changes(ctx, name, m.places[name].Cursor, 1, checkEvery) // Its turn will meet the same.
		})
	}
	<-ctx.Done()
}

func (m *mirror) changes(ctx context.Context, name, cursor string, most uint32, wait time.Duration) (*apiv1.ChangesResponse, error) {
	return m.Records.Changes(ctx, &apiv1.ChangesRequest{Collection: name, Cursor: cursor, MaxChanges: most, Wait: durationpb.New(wait)})
}
