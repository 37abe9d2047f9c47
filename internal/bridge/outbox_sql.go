package bridge

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/fedrelay/fedrelay/internal/refusal"
)

// byIndex keeps the planner to the outbox's index. The table goes from empty to
// huge and back faster than its statistics follow.
const byIndex = `SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL enable_sort = off`

// mark is the row of fedrelay.outbox_mark.
type mark struct {
	batches                       int64
	restoredThrough, restoredFrom *time.Time
	// now is the database's clock, and ours the relay's, a little earlier.
	now, ours time.Time
}

func readMark(ctx context.Context, tx pgx.Tx, now time.Time) (mark, error) {
	m := mark{ours: now}
	err := tx.QueryRow(ctx, `SELECT batches, restored_through, restored_from, clock_timestamp() FROM fedrelay.outbox_mark`).
		Scan(&m.batches, &m.restoredThrough, &m.restoredFrom, &m.now)
	return m, err
}

// doubt returns the earliest that a row can have been taken in a history that a
// restore has undone, by the relay's clock, or zero if it cannot have been.
func (m mark) doubt(created time.Time) time.Time {
	if m.restoredThrough == nil || created.After(*m.restoredThrough) {
		return time.Time{}
	}
	// The clocks may have differed then as they do now, or one may have jumped since.
	since := created.Add(min(0, m.ours.Sub(m.now)))
	if since.Before(*m.restoredFrom) {
		return *m.restoredFrom
	}
	return since
}

// advance counts a batch, and so locks out any other. It reports false if one has
// come between, such as an earlier one of ours whose commit seemed to fail.
func (m mark) advance(ctx context.Context, tx pgx.Tx, untakenUntil time.Time) (bool, error) {
	done, err := tx.Exec(ctx, `UPDATE fedrelay.outbox_mark SET batches = batches + 1, untaken_until = $2 WHERE batches = $1`, m.batches, untakenUntil)
	return done.RowsAffected() == 1, err
}

// noteRestore casts doubt on the rows that p may have seen, and brings the count past p's.
func noteRestore(ctx context.Context, tx pgx.Tx, p Progress) error {
	_, err := tx.Exec(ctx, `
		UPDATE fedrelay.outbox_mark SET batches = $1::bigint + 1,
			restored_through = greatest(restored_through, $2), restored_from = least(restored_from, untaken_until)`, p.Batches, p.Newest)
	return err
}

// lanesQuery hops from lane to lane in the index, whatever their length. It goes
// backwards, as a lane's deleted rows lie at its start.
const lanesQuery = `
	WITH RECURSIVE lanes(tenant, destination, n) AS (
		SELECT $1::text COLLATE "C", $2::text COLLATE "C", 0
		UNION ALL
		SELECT next.*, n + 1 FROM lanes, LATERAL (
			SELECT o.tenant, o.destination FROM fedrelay.outbox o
			WHERE (o.tenant, o.destination) < (lanes.tenant, lanes.destination)
			ORDER BY o.tenant DESC, o.destination DESC, o.seq DESC LIMIT 1) next
		WHERE n < $3)
	SELECT tenant, destination FROM lanes WHERE n > 0`

// pastAll is greater than any lane.
var pastAll = Lane{Tenant: "~"}

// listLanes returns the lanes that have rows, downwards from below one.
func listLanes(ctx context.Context, tx pgx.Tx, below Lane) ([]Lane, error) {
	rows, _ := tx.Query(ctx, lanesQuery, below.Tenant, below.Destination, listedLanes)
	return pgx.CollectRows(rows, pgx.RowToStructByPos[Lane])
}

// A row is one of the outbox. Its place lasts as long as the transaction that read it.
type row struct {
	place               string
	seq                 int64
	created             time.Time
	id, mailbox, key    string
	payload, headers    []byte
	ttlMicros           int64
	version, generation int64

	// doubt is the earliest that it can have been taken before, or zero.
	doubt time.Time
}

// rowsQuery reads each lane from its start, every time. A transaction's rows
// appear together, so those that commit late are found, and in their order.
const rowsQuery = `
	SELECT lanes.n, ctid::text, seq, created_at, id, coalesce(mailbox, ''), coalesce(key, ''), payload, headers,
		coalesce(extract(epoch FROM ttl) * 1e6, 0)::bigint, coalesce(version, 0), coalesce(generation, 0)
	FROM unnest($1::text[], $2::text[], $3::int[]) WITH ORDINALITY lanes(tenant, destination, most, n), LATERAL (
		SELECT o.ctid, o.*, sum(size) OVER (ORDER BY seq ROWS UNBOUNDED PRECEDING) - size AS before
		FROM fedrelay.outbox o,
			LATERAL (SELECT coalesce(length(payload), 0) + coalesce(length(headers::text), octet_length(key), 0) AS size) sized
		WHERE o.tenant = lanes.tenant AND o.destination = lanes.destination
		ORDER BY seq LIMIT lanes.most) first
	WHERE before < $4`

// readRows gives each share the first rows of its lane, and returns the shares that got any.
func readRows(ctx context.Context, tx pgx.Tx, batch []*share) ([]*share, error) {
	tenants, destinations, most := make([]string, len(batch)), make([]string, len(batch)), make([]int, len(batch))
	for i, s := range batch {
		tenants[i], destinations[i], most[i] = s.Tenant, s.Destination, s.most
	}
	var (
		n int
		r row
	)
	rows, _ := tx.Query(ctx, rowsQuery, tenants, destinations, most, batchBytes/len(batch))
	_, err := pgx.ForEachRow(rows,
		[]any{&n, &r.place, &r.seq, &r.created, &r.id, &r.mailbox, &r.key, &r.payload, &r.headers, &r.ttlMicros, &r.version, &r.generation},
		func() error {
			batch[n-1].rows = append(batch[n-1].rows, r)
			return nil
		})
	for _, s := range batch {
		slices.SortFunc(s.rows, func(a, b row) int { return cmp.Compare(a.seq, b.seq) })
	}
	return slices.DeleteFunc(batch, func(s *share) bool { return len(s.rows) == 0 }), err
}

const holdsQuery = `SELECT EXISTS (SELECT FROM fedrelay.outbox WHERE tenant = $1 AND destination = $2 AND seq <= $3)`

// holds reports whether a lane has any row up to a seq.
func holds(ctx context.Context, tx pgx.Tx, lane Lane, through int64) (found bool, err error) {
	err = tx.QueryRow(ctx, holdsQuery, lane.Tenant, lane.Destination, through).Scan(&found)
	return found, err
}

const (
	deleteQuery = `DELETE FROM fedrelay.outbox WHERE ctid = ANY ($1::tid[])`
	failQuery   = `
		INSERT INTO fedrelay.failed (tenant, reason, detail, action, to_domain, mailbox, id, collection, key, payload, headers, ttl, version, generation, created_at)
		SELECT tenant, reason, detail, CASE WHEN key IS NULL THEN 'send' WHEN payload IS NULL THEN 'delete' ELSE 'put' END,
			substring(destination FROM '^peers/(.*)'), mailbox, CASE WHEN key IS NULL THEN id END,
			substring(destination FROM '^collections/(.*)'), key, payload, headers, ttl, version, generation, created_at
		FROM unnest($1::tid[], $2::text[], $3::text[]) refused(place, reason, detail),
			LATERAL (SELECT * FROM fedrelay.outbox WHERE ctid = place LIMIT 1) o`
)

// settlement is the rows that are to leave the outbox.
type settlement struct {
	places                   []string
	failed, reasons, details []string
}

func (s *settlement) add(r *row, refused *refusal.Error) {
	if s.places = append(s.places, r.place); refused != nil {
		s.failed, s.reasons, s.details = append(s.failed, r.place), append(s.reasons, string(refused.Reason)), append(s.details, ascii(refused.Text))
	}
}

func (s *settlement) apply(ctx context.Context, tx pgx.Tx) error {
	if len(s.failed) > 0 {
		if _, err := tx.Exec(ctx, failQuery, s.failed, s.reasons, s.details); err != nil {
			return err
		}
	}
	_, err := tx.Exec(ctx, deleteQuery, s.places)
	return err
}

// ascii returns text that a database can hold whatever its encoding.
func ascii(text string) string {
	quoted := strconv.QuoteToASCII(text)
	return strings.ReplaceAll(quoted[1:len(quoted)-1], `\"`, `"`)
}
