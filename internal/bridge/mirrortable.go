package bridge

import (
	"context"
	"errors"
	"math"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/fedrelay/fedrelay/relay/apiv1"
)

const (
	setReaders = `
		WITH wanted AS (SELECT * FROM unnest($1::text[], $2::text[]) AS w (tenant, collection)),
		revoked AS (DELETE FROM fedrelay.readers r WHERE NOT EXISTS (SELECT FROM wanted w WHERE (w.tenant, w.collection) = (r.tenant, r.collection)))
		INSERT INTO fedrelay.readers SELECT * FROM wanted ON CONFLICT DO NOTHING`

	// The row is made if need be, so that there is always one to lock.
	lockMirror = `
		INSERT INTO fedrelay.mirrors VALUES ($1, '', 1, false)
		ON CONFLICT (collection) DO UPDATE SET cursor = mirrors.cursor
		RETURNING cursor, pass, sweeping`

	lastPass = `SELECT coalesce((SELECT pass FROM fedrelay.records WHERE collection = $1 ORDER BY pass DESC LIMIT 1), 0)` //nolint:gosec // It is no password.

	// With "=", a collection that is too new for the statistics would be scanned.
	deleteRecords = `DELETE FROM fedrelay.records WHERE key_id = ANY ($2) AND collection IS NOT DISTINCT FROM $1`

	putRecords = `
		INSERT INTO fedrelay.records (collection, pass, key, key_id, value, generation, version, origin)
		SELECT $1, $2, * FROM unnest($3::text[], $4::bytea[], $5::bytea[], $6::bigint[], $7::bigint[], $8::text[])
		ON CONFLICT (collection, key) DO UPDATE SET
			(pass, key_id, value, generation, version, origin) =
			(excluded.pass, excluded.key_id, excluded.value, excluded.generation, excluded.version, excluded.origin)`

	sweepRecords = `
		DELETE FROM fedrelay.records WHERE ctid = ANY (ARRAY(
			SELECT ctid FROM fedrelay.records WHERE collection = $1 AND pass < $2 ORDER BY pass LIMIT $3))`
)

// errMoved says that fedrelay.mirrors is not as it was last seen.
var errMoved = errors.New("the mirror's cursor has moved")

// place is a row of fedrelay.mirrors. With no cursor, the feed is yet to be read.
type place struct {
	Cursor   string
	Pass     int64
	Sweeping bool
}

// survey brings fedrelay.readers up to the tenants' grants, and reads where the
// mirrors stand. Doing both all the time is what undoes a restore.
func (m *mirror) survey(ctx context.Context) error {
	var tenants, collections []string
	for _, caller := range m.Tenants.All() {
		for _, c := range m.Collections {
			if caller.MayRead(c) == nil {
				tenants, collections = append(tenants, caller.Tenant()), append(collections, c)
			}
		}
	}
	return m.db.Tx(ctx, "mirror_survey", func(ctx context.Context, tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, setReaders, tenants, collections); err != nil {
			return err
		}
		var name string
		var at place
		m.places = map[string]place{}
		rows, _ := tx.Query(ctx, "SELECT collection, cursor, pass, sweeping FROM fedrelay.mirrors")
		_, err := pgx.ForEachRow(rows, []any{&name, &at.Cursor, &at.Pass, &at.Sweeping}, func() error {
			m.places[name] = at
			return nil
		})
		return err
	})
}

// apply commits a page of changes with its cursor, and only onto the cursor that
// it was read after: on an older one, it would leave out the changes in between.
// It returns the records that the database cannot hold.
func (m *mirror) apply(ctx context.Context, name string, page *apiv1.ChangesResponse, anew, atEnd bool) (unfit []*apiv1.Record, err error) {
	live, deleted := sortChanges(page.GetChanges())
	var at place
	err = m.db.Tx(ctx, "mirror", func(ctx context.Context, tx pgx.Tx) (err error) {
		if err := tx.QueryRow(ctx, lockMirror, name).Scan(&at.Cursor, &at.Pass, &at.Sweeping); err != nil {
			return err
		}
		if at.Cursor != m.places[name].Cursor {
			return errMoved
		}
		if anew {
			if err := tx.QueryRow(ctx, lastPass, name).Scan(&at.Pass); err != nil {
				return err
			}
			at.Pass, at.Sweeping = at.Pass+1, at.Pass > 0
		}
		if len(deleted) > 0 {
			if _, err := tx.Exec(ctx, deleteRecords, name, deleted); err != nil {
				return err
			}
		}
		hopeless := func(r *apiv1.Record) bool { return hasNUL(r.GetKey()) }
		if _, unfit, err = sift(ctx, tx, live, hopeless, func(part []*apiv1.Record) error { return put(ctx, tx, name, at.Pass, part) }); err != nil {
			return err
		}
		if at.Sweeping && atEnd {
			if at.Sweeping, err = sweep(ctx, tx, name, at.Pass); err != nil {
				return err
			}
		}
		at.Cursor = page.GetCursor()
		_, err = tx.Exec(ctx, "UPDATE fedrelay.mirrors SET cursor = $2, pass = $3, sweeping = $4 WHERE collection = $1", name, at.Cursor, at.Pass, at.Sweeping)
		return err
	})
	if err == nil {
		m.places[name] = at
	}
	return unfit, err
}

// sortChanges returns the live records, and the ids of the deleted ones.
func sortChanges(changes []*apiv1.Change) (live []*apiv1.Record, deleted [][]byte) {
	// A key has two ids if "owned" was changed, and a statement may write its row only once.
	seen := make(map[string]bool, len(changes))
	for _, c := range slices.Backward(changes) {
		if r := c.GetRecord(); r.GetDeleted() {
			deleted = append(deleted, r.GetKeyId())
		} else if !seen[r.GetKey()] {
			seen[r.GetKey()], live = true, append(live, r)
		}
	}
	slices.Reverse(live)
	return live, deleted
}

func put(ctx context.Context, tx pgx.Tx, collection string, pass int64, records []*apiv1.Record) error {
	var (
		keys, origins         []string
		ids, values           [][]byte
		generations, versions []uint64
	)
	for _, r := range records {
		keys, ids, values = append(keys, r.GetKey()), append(ids, r.GetKeyId()), append(values, notNull(r.GetValue()))
		generations, versions, origins = append(generations, r.GetGeneration()), append(versions, r.GetVersion()), append(origins, r.GetOrigin())
	}
	_, err := tx.Exec(ctx, putRecords, collection, pass, keys, ids, values, generations, versions, origins)
	return err
}

// sweep deletes a batch of the rows from before a pass.
func sweep(ctx context.Context, tx pgx.Tx, collection string, pass int64) (more bool, err error) {
	done, err := tx.Exec(ctx, sweepRecords, collection, pass, mirrorBatch)
	return done.RowsAffected() == mirrorBatch, err
}

// drop deletes a batch of a collection that is no longer mirrored. Its cursor goes
// with the first, so that it starts afresh if it comes back before the last.
func (m *mirror) drop(ctx context.Context, name string) error {
	var more bool
	err := m.db.Tx(ctx, "mirror_drop", func(ctx context.Context, tx pgx.Tx) (err error) {
		if _, err := tx.Exec(ctx, "UPDATE fedrelay.mirrors SET cursor = '' WHERE collection = $1", name); err != nil {
			return err
		}
		if more, err = sweep(ctx, tx, name, math.MaxInt64); err == nil && !more {
			_, err = tx.Exec(ctx, "DELETE FROM fedrelay.mirrors WHERE collection = $1", name)
		}
		return err
	})
	if m.places[name] = (place{}); !more {
		delete(m.places, name)
	}
	return err
}
