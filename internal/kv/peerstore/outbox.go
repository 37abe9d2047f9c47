package peerstore

import (
	"maps"
	"slices"

	"github.com/fedrelay/fedrelay/config"
	"github.com/fedrelay/fedrelay/internal/refusal"
	"github.com/fedrelay/fedrelay/queue"
)

// Append takes all of a submission or none.
func (s *Store) Append(sub queue.Submission, limits config.Queue) (duplicates int, err error) {
	lowDisk := s.kv.CheckSpace()
	err = s.update(func(tx *txn) error {
		in := s.newIntake(tx, s.out, sub.Tenant, sub.Mailbox, len(sub.Messages))
		if duplicates, err = sub.Admit(limits, s.out.usage(sub.Mailbox, lowDisk), in); err != nil {
			return err
		}
		for messages, ids := range in.runs() {
			s.lastTag = queue.NextTag(s.lastTag, tx.now, s.host.Uint64())
			s.out.add(tx, sub.Mailbox, runHead{
				epoch: tx.Epoch(), tag: s.lastTag, tenant: sub.Tenant, sentAt: tx.now, deadline: tx.now.Add(sub.TTL),
			}, messages, ids)
		}
		s.trimSentIDs(tx, limits)
		return nil
	})
	return duplicates, err
}

// Trace looks up a message by its id.
func (s *Store) Trace(tenant, mailbox, id string) (fate queue.Fate, err error) {
	err = s.update(func(tx *txn) error {
		hit, ok := s.out.ids.find(tx, s.hasher.id(idScope(tenant, mailbox), []byte(id)))
		if !ok {
			return refusal.Errorf(refusal.NotFound,
				"no message with that id was sent to that mailbox, or it is older than queue.dedup_window; check all three names")
		}
		fate.Dead = hit.block.dead[hit.index]
		if h := s.out.head(tx, s.out.byID[hit.block.lane], hit.number); h != nil && h.holds(hit.index) {
			fate.Queued = messageNumber(hit.number, hit.index)
		}
		return nil
	})
	return fate, err
}

// Lanes lists the mailboxes that have messages queued.
func (s *Store) Lanes() (mailboxes []string, err error) {
	s.kv.Exclusive(func() { mailboxes = slices.Collect(maps.Keys(s.out.lanes)) })
	slices.Sort(mailboxes)
	return mailboxes, s.kv.Err()
}

func (s *Store) trimSentIDs(tx *txn, limits config.Queue) {
	s.out.ids.trim(tx, limits, func(run uint64, b *idBlock) bool { return s.holdsIDs(tx, run, b) })
}

// holdsIDs reports whether any of a block's messages is queued or a dead letter.
func (s *Store) holdsIDs(tx *txn, run uint64, b *idBlock) bool {
	return b.deadRows > 0 || s.out.head(tx, s.out.byID[b.lane], run) != nil
}

// releaseIDs follows the removal of something that held a run's ids. If they
// were left behind and that was the last holder, they get a new window.
func (s *Store) releaseIDs(tx *txn, run uint64) {
	ids := &s.out.ids
	if run >= ids.passed {
		return
	}
	if b := ids.get(tx, run); b != nil && !s.holdsIDs(tx, run, b) {
		ids.forget(tx, run, b)
		ids.append(tx, s.out.next, idBlock{dead: b.dead, entries: b.entries})
		s.out.next++
	}
}
