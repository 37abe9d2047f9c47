package recordstore

import (
	"errors"
	"math"
	"time"

	"github.com/fedrelay/fedrelay/internal/kv"
	"github.com/fedrelay/fedrelay/internal/replica"
)

const (
	// maxOperationBytes bounds the remembered operations, each of which counts
	// as its results and operationOverhead. Past it the oldest go early.
	maxOperationBytes = 256 << 20
	operationOverhead = 128
	// expireSteps is about how many rows one transaction of Expire changes.
	expireSteps = 1000
)

// What a store's expiresFrom is before the table has been read, and while that is empty.
const (
	unknown = 0
	never   = math.MaxInt64
)

// An expiry is what one transaction leaves to be forgotten later.
type expiry struct {
	at             time.Time
	operation      []byte // the key of its row
	operationBytes int64
	tombstones     []uint64 // the change numbers of those that have a name
}

func (t *transaction) Operation(id string) (op replica.Operation, ok bool) {
	b, ok := t.tx.Get(named(t.names, operationTable, []byte(id)))
	if !ok {
		return op, false
	}
	_, op = decodeOperation(t.tx.Fields(b))
	return op, true
}

// decodeOperation also returns its place in the expiry table.
func decodeOperation(f *kv.Fields) (place uint64, op replica.Operation) {
	place, op.At = f.Uint(), f.Time()
	copy(op.Mutations[:], f.Bytes())
	var origin string
	for f.More() {
		r := replica.Result{Generation: f.Uint(), Version: f.Uint(), Deleted: f.Bool()}
		if changes := f.Bool(); changes {
			origin = f.Text()
		}
		r.Origin = origin
		op.Results = append(op.Results, r)
	}
	return place, op
}

func (t *transaction) Forgot() time.Time {
	if stored := readForgot(t.tx); stored.After(t.summary.forgot) {
		return stored
	}
	return t.summary.forgot
}

func readForgot(tx *kv.Tx) time.Time {
	if b, ok := tx.Get(kv.Key(forgotTable)); ok {
		return tx.Fields(b).Time()
	}
	return time.Time{}
}

func (t *transaction) SetOperation(id string, op replica.Operation) {
	if t.expiry.operation != nil { // A row of the expiry table names one.
		t.summary.enqueue(t.tx, t.expiry, t.now())
		t.expiry = expiry{}
	}
	b := t.scratch[:0].Uint(t.summary.next).Time(op.At).Bytes(op.Mutations[:])
	var origin string
	for _, r := range op.Results {
		if b = b.Uint(r.Generation).Uint(r.Version).Bool(r.Deleted).Bool(r.Origin != origin); r.Origin != origin {
			b, origin = b.Text(r.Origin), r.Origin
		}
	}
	t.expiry.operation, t.expiry.operationBytes = named(t.names, operationTable, []byte(id)), int64(len(b))+operationOverhead
	t.tx.Set(t.expiry.operation, b)
	t.dirty = true
}

// enqueue puts x at the end of the expiry table, unless it is empty.
func (s *summary) enqueue(tx *kv.Tx, x expiry, now time.Time) {
	if x.operation == nil && len(x.tombstones) == 0 {
		return
	}
	b := kv.Row{}.Time(now).Bytes(x.operation).Int(x.operationBytes)
	for _, change := range x.tombstones {
		b = b.Uint(change)
	}
	tx.Set(kv.Key(expiryTable, s.next), b)
	s.next++
	for s.operationBytes += x.operationBytes; s.operationBytes > maxOperationBytes && !tx.Failed(); {
		s.dequeue(tx, s.peek(tx))
	}
}

// peek returns the oldest row of the expiry table, which must not be empty.
func (s *summary) peek(tx *kv.Tx) expiry {
	b, ok := tx.Get(kv.Key(expiryTable, s.oldest))
	if !ok {
		tx.Corrupt(errors.New("its expiry table has a gap"))
	}
	return decodeExpiry(tx.Fields(b))
}

func decodeExpiry(f *kv.Fields) expiry {
	x := expiry{at: f.Time(), operation: f.Bytes(), operationBytes: f.Int()}
	for f.More() {
		x.tombstones = append(x.tombstones, f.Uint())
	}
	return x
}

// dequeue forgets what x, the oldest row of the expiry table, names.
func (s *summary) dequeue(tx *kv.Tx, x expiry) {
	if len(x.operation) > 0 {
		// The id may have been used again since, and then expires later.
		if b, ok := tx.Get(x.operation); ok && tx.Fields(b).Uint() == s.oldest {
			tx.Delete(x.operation)
			if x.at.After(s.forgot) {
				s.forgot = x.at
			}
		}
	}
	for _, change := range x.tombstones {
		// The row keeps its place in the feed, as nothing that is ordered changes.
		if b, ok := tx.Get(kv.Key(feedTable, change)); ok {
			row := decodeRow(tx, change, b)
			row.Record[0].Key, row.Via = "", 0
			tx.Set(kv.Key(feedTable, change), encodeRow(nil, row))
			tx.Litter()
		}
	}
	tx.Delete(kv.Key(expiryTable, s.oldest))
	s.oldest++
	s.operationBytes -= x.operationBytes
}

func (s *store) Expire(window time.Duration) (more bool, err error) {
	// A row from the future, left by a clock that was wrong, must not hold up
	// those behind it.
	now := s.now()
	due := func(at time.Time) bool { return now.Sub(at).Abs() >= window }
	if from := s.expiresFrom.Load(); from == never || from != unknown && !due(time.UnixMicro(from)) || s.kv.Err() != nil || s.kv.KeepsIDs() {
		return false, nil
	}
	_, err = s.kv.Apply(func(tx *kv.Tx) error {
		sum, steps, from := readSummary(tx), 0, int64(never)
		for sum.oldest < sum.next && !tx.Failed() {
			x := sum.peek(tx)
			if more = steps >= expireSteps; more || !due(x.at) {
				from = x.at.UnixMicro()
				break
			}
			sum.dequeue(tx, x)
			steps += 1 + len(x.tombstones)
		}
		if s.expiresFrom.Store(from); steps > 0 {
			sum.write(tx)
		}
		return nil
	})
	return more && err == nil, err
}
