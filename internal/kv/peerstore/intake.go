package peerstore

import (
	"iter"

	"github.com/fedrelay/fedrelay/queue"
)

// intake is a [queue.Intake]. It only gathers, so that a refused submission
// has changed nothing.
type intake struct {
	tx     *txn
	ids    *idLog
	hasher *hasher
	scope  []byte

	last     idEntry
	pending  map[idHash]digest
	messages []queue.Message
	entries  []byte
}

func (s *Store) newIntake(tx *txn, b *box, tenant, mailbox string, expect int) *intake {
	return &intake{
		tx: tx, ids: &b.ids, hasher: s.hasher, scope: idScope(tenant, mailbox),
		pending:  make(map[idHash]digest, expect),
		messages: make([]queue.Message, 0, expect),
		entries:  make([]byte, 0, expect*idEntryBytes),
	}
}

func (in *intake) Recall(m queue.Message) queue.Recall {
	in.last = idEntry{in.hasher.id(in.scope, m.ID()), in.hasher.digest(m)}
	known, ok := in.pending[in.last.id]
	if !ok {
		var hit idHit
		if hit, ok = in.ids.find(in.tx, in.last.id); ok {
			known = hit.block.entry(hit.index).digest
		}
	}
	switch {
	case !ok:
		return queue.Unseen
	case known == in.last.digest:
		return queue.Duplicate
	default:
		return queue.Reused
	}
}

func (in *intake) Keep(m queue.Message) {
	in.pending[in.last.id] = in.last.digest
	in.messages = append(in.messages, m)
	in.entries = append(append(in.entries, in.last.id[:]...), in.last.digest[:]...)
}

// truncate takes back all but the first n messages that were kept.
func (in *intake) truncate(n int) {
	for i := n; i < len(in.messages); i++ {
		delete(in.pending, idHash(in.entries[i*idEntryBytes:]))
	}
	in.messages, in.entries = in.messages[:n], in.entries[:n*idEntryBytes]
}

// runs cuts what was kept into runs, each with its id entries.
func (in *intake) runs() iter.Seq2[[]queue.Message, []byte] {
	return func(yield func([]queue.Message, []byte) bool) {
		for messages, entries := in.messages, in.entries; len(messages) > 0; {
			n, bytes := 1, len(messages[0])
			for n < min(len(messages), queue.MaxRunMessages) && bytes+len(messages[n]) <= maxRunBytes {
				n, bytes = n+1, bytes+len(messages[n])
			}
			if !yield(messages[:n], entries[:n*idEntryBytes]) {
				return
			}
			messages, entries = messages[n:], entries[n*idEntryBytes:]
		}
	}
}
