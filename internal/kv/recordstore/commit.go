package recordstore

import (
	"context"

	"github.com/fedrelay/fedrelay/conflict"
	"github.com/fedrelay/fedrelay/internal/kv"
	"github.com/fedrelay/fedrelay/internal/replica"
	"github.com/fedrelay/fedrelay/tombstones"
)

// A transaction is a [replica.Tx]. What many records share is changed in memory
// and written once, by finish.
type transaction struct {
	*store
	tx      *kv.Tx
	summary summary
	dirty   bool // the summary changed
	usage   map[conflict.OwnerID]int64
	digests map[replica.Range]*replica.Parts
	expiry  expiry

	scratch kv.Row
	// A Replace mostly follows the Row of the same key.
	lastID  conflict.KeyID
	lastKey []byte
}

func (s *store) Commit(_ context.Context, fn func(replica.Tx) error) (state replica.State, err error) {
	var grew bool
	err = s.kv.Update(func(tx *kv.Tx) error {
		t := &transaction{
			store: s, tx: tx, summary: readSummary(tx),
			usage: map[conflict.OwnerID]int64{}, digests: map[replica.Range]*replica.Parts{},
		}
		state = t.summary.State
		if err := fn(t); err != nil {
			return err
		}
		t.finish()
		if !tx.Failed() {
			state, grew = t.summary.State, t.summary.Head.Change > state.Head.Change
		}
		return nil
	})
	if grew {
		s.changed.Notify()
	}
	return state, err
}

func (t *transaction) finish() {
	if !t.dirty {
		return
	}
	for owner, bytes := range t.usage {
		t.tx.Set(t.ownerKey(usageTable, owner), t.scratch[:0].Int(bytes))
	}
	for r, parts := range t.digests {
		t.scratch = encodeParts(t.scratch[:0], parts)
		t.tx.Set(t.digestKey(r), t.scratch)
	}
	t.summary.enqueue(t.tx, t.expiry, t.now())
	t.summary.write(t.tx)
}

func (t *transaction) State() replica.State { return t.summary.State }

func (t *transaction) keyOf(id conflict.KeyID) []byte {
	if t.lastKey == nil || t.lastID != id {
		t.lastID, t.lastKey = id, t.indexKey(id)
	}
	return t.lastKey
}

func (t *transaction) Row(id conflict.KeyID) replica.Row { return rowAt(t.tx, t.keyOf(id)) }

func (t *transaction) Replace(held, next replica.Row) {
	first, change := next.Record[0], t.tx.NextChange()
	p := pointer{change, next.Record.Live(), replica.Fingerprint(next.Record)}
	if len(held.Record) > 0 {
		t.tx.DeleteSized(kv.Key(feedTable, held.Change), int(replica.Size(held.Record)))
	}
	t.scratch = encodeRow(t.scratch[:0], next)
	t.tx.Set(kv.Key(feedTable, change), t.scratch)
	t.tx.Set(t.keyOf(first.ID), p.encode(t.scratch[:0]))

	t.summary.Head, t.dirty = t.tx.Position(), true
	t.count(held.Record, next.Record)
	t.digest(held.Record, first.ID, p.fingerprint)
	t.journal(held.Record, first, change)
	if first.Deleted && first.Key != "" {
		t.expiry.tombstones = append(t.expiry.tombstones, change)
	}
}

func (t *transaction) count(held, next conflict.Record) {
	s, owner := &t.summary, next[0].ID.Owner()
	growth := replica.Size(next) - replica.Size(held)
	t.usage[owner] = t.Usage(owner) + growth
	s.Bytes += growth
	s.Traits |= replica.TraitsOf(next)
	if held.Live() {
		s.Records--
	} else if len(held) > 0 {
		s.Tombstones--
	}
	if next.Live() {
		s.Records++
	} else {
		s.Tombstones++
	}
}

func (t *transaction) digest(held conflict.Record, id conflict.KeyID, fingerprint replica.Sum) {
	bucket, root := replica.Bucket(id), replica.Range{Owner: id.Owner()}
	r := root.Part(root.PartOf(bucket))
	if t.digests[r] == nil {
		t.digests[r] = new(t.parts(t.tx, r))
	}
	digest := &t.digests[r][r.PartOf(bucket)]
	digest.Sum.Toggle(replica.Fingerprint(held))
	digest.Sum.Toggle(fingerprint)
	if len(held) == 0 {
		digest.Keys++
	}
}

// journal leaves the ledger any deletion that e proves and held did not.
func (t *transaction) journal(held conflict.Record, e conflict.Entry, change uint64) {
	var known conflict.Entry
	if len(held) > 0 {
		known, _ = held[0].Tombstone()
	}
	if tombstone, _ := e.Tombstone(); tombstones.Supersedes(tombstone, known) {
		t.tx.Set(kv.Key(journalTable, change), encodeRecord(t.scratch[:0], conflict.Record{tombstone}))
		t.summary.LastDeletion = change
	}
}

func (t *transaction) Usage(owner conflict.OwnerID) int64 {
	if _, ok := t.usage[owner]; !ok {
		t.usage[owner] = 0
		if b, ok := t.tx.Get(t.ownerKey(usageTable, owner)); ok {
			t.usage[owner] = t.tx.Fields(b).Int()
		}
	}
	return t.usage[owner]
}

func (t *transaction) SetCursor(domain string, c replica.Cursor) {
	t.tx.Set(named(t.names, cursorTable, []byte(domain)),
		kv.Row{}.Bytes(c.Position).Uint(c.Change).Bool(c.Claimed).Bool(c.Granted).Uint(c.Refused))
}

func (t *transaction) SetProven(domain string, change uint64) {
	t.tx.Set(named(t.names, provenTable, []byte(domain)), kv.Row{}.Uint(change))
}

func (t *transaction) SetRecovery(r replica.Recovery) { t.summary.Recovery, t.dirty = r, true }
