package peerstore

import (
	"errors"
	"time"

	"github.com/fedrelay/fedrelay/config"
	"github.com/fedrelay/fedrelay/internal/incident"
	"github.com/fedrelay/fedrelay/internal/kv"
	"github.com/fedrelay/fedrelay/internal/refusal"
	"github.com/fedrelay/fedrelay/queue"
)

// deadLetters counts the rows numbered [first, next), from both boxes. They
// have a budget of their own, so that an outage's leftovers refuse nothing new.
type deadLetters struct {
	first, next              uint64
	messages, bytes, dropped int64
	oldest                   time.Time // when the first row died
}

func (d *deadLetters) appendTotals(row kv.Row) kv.Row {
	return row.Uint(d.first).Uint(d.next).Int(d.messages).Int(d.bytes).Int(d.dropped).Time(d.oldest)
}

func (d *deadLetters) readTotals(f *kv.Fields) {
	*d = deadLetters{f.Uint(), f.Uint(), f.Int(), f.Int(), f.Int(), f.Time()}
}

func (d *deadLetters) aged(now time.Time, limits config.Queue) bool {
	return d.messages > 0 && now.Sub(d.oldest) >= limits.DeadLetterTTL
}

func (d *deadLetters) due(now time.Time, limits config.Queue) bool {
	return d.aged(now, limits) || d.bytes > limits.DeadLetterMaxBytes
}

// deadRow is the messages of one run that died together.
type deadRow struct {
	diedAt time.Time
	// sentRun is the run whose ids the row holds, if it died in the outbox.
	sentRun         uint64
	reason          refusal.Reason
	mailbox, tenant string
	sentAt          time.Time
	messages        []queue.Message
}

func (r *deadRow) row() kv.Row {
	return append(kv.Row{}.Time(r.diedAt).Uint(r.sentRun).Text(string(r.reason)).
		Text(r.mailbox).Text(r.tenant).Time(r.sentAt), queue.Pack(r.messages)...)
}

func readDeadRow(tx *txn, row []byte) deadRow {
	f := tx.Fields(row)
	r := deadRow{
		diedAt: f.Time(), sentRun: f.Uint(), reason: refusal.Reason(f.Text()),
		mailbox: f.Text(), tenant: f.Text(), sentAt: f.Time(),
	}
	var err error
	r.messages, err = queue.Unpack(f.Rest())
	tx.Corrupt(err)
	return r
}

// bury copies messages of a run into a dead letter. The caller removes them.
func (s *Store) bury(tx *txn, b *box, h *runHead, indexes []int, reason refusal.Reason) {
	r := deadRow{diedAt: tx.now, reason: reason, mailbox: h.lane.mailbox, tenant: h.tenant, sentAt: h.sentAt}
	d, body := &s.dead, b.body(tx, h)
	if d.messages == 0 {
		d.oldest = tx.now
	}
	for _, i := range indexes {
		r.messages = append(r.messages, body[i])
		d.messages, d.bytes = d.messages+1, d.bytes+body[i].Size()
	}
	if b == s.out {
		r.sentRun = h.run
		b.ids.edit(tx, h.run, func(ids *idBlock) {
			ids.deadRows++
			for _, i := range indexes {
				ids.die(i, reason)
			}
		})
	}
	tx.Set(kv.Key(deadTable, d.next), r.row())
	d.next++
}

// trimDead drops dead letters that are past their time or their budget, oldest
// first, and counts them.
func (s *Store) trimDead(tx *txn, limits config.Queue) {
	d := &s.dead
	for steps := 0; d.due(tx.now, limits) && steps < sweepSteps && !tx.Failed(); steps++ {
		tx.changed = true
		key := kv.Key(deadTable, d.first)
		row, ok := tx.Get(key)
		if !ok {
			tx.Corrupt(errors.New("a dead letter is missing"))
			return
		}
		r := readDeadRow(tx, row)
		if d.oldest = r.diedAt; !d.due(tx.now, limits) {
			return
		}
		aged := d.aged(tx.now, limits)
		if !aged {
			s.incidents.Raise(incident.ID{Kind: incident.Capacity, Subject: s.kv.Subject(), Key: "dead letters"},
				"dead letters have passed queue.dead_letter_max_bytes, so the oldest are dropped early; find why messages die, or raise the limit")
		}
		for len(r.messages) > 0 && (aged || d.bytes > limits.DeadLetterMaxBytes) {
			d.messages, d.bytes, d.dropped = d.messages-1, d.bytes-r.messages[0].Size(), d.dropped+1
			r.messages = r.messages[1:]
		}
		if len(r.messages) > 0 {
			tx.Set(key, r.row())
			return
		}
		tx.DeleteSized(key, len(row))
		d.first++
		if r.sentRun != 0 {
			s.out.ids.edit(tx, r.sentRun, func(ids *idBlock) { ids.deadRows-- })
			s.releaseIDs(tx, r.sentRun)
		}
	}
}
