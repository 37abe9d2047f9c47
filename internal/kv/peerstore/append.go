package peerstore

import (
	"cmp"
	"slices"
	"sync"

	"github.com/fedrelay/fedrelay/config"
	"github.com/fedrelay/fedrelay/queue"
)

// maxAppendBytes is where a group of submissions is cut into transactions.
const maxAppendBytes = 1 << 20

// appends gathers the submissions that arrive during one sync. One of their
// callers then leads: it commits them all, and makes a single run of those for
// the same lane. Many small Sends thus cost about what one large one does, here
// and at every later step.
type appends struct {
	mu      sync.Mutex
	waiting []*appendCall
	led     bool
}

type appendCall struct {
	queue.Submission
	limits config.Queue
	// turn gets true if the call is to lead, and false once it has its result.
	turn       chan bool
	duplicates []uint32
	err        error
}

// Append takes all of a submission or none.
func (s *Store) Append(sub queue.Submission, limits config.Queue) (duplicates []uint32, err error) {
	c := &appendCall{Submission: sub, limits: limits, turn: make(chan bool, 1)}
	if s.appends.join(c) || <-c.turn {
		group := s.appends.take()
		s.appendGroup(group)
		s.appends.handOver()
		for _, other := range group {
			other.turn <- false
		}
	}
	return c.duplicates, c.err
}

func (a *appends) join(c *appendCall) (leads bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.waiting = append(a.waiting, c)
	leads, a.led = !a.led, true
	return leads
}

func (a *appends) take() (group []*appendCall) {
	a.mu.Lock()
	defer a.mu.Unlock()
	group, a.waiting = a.waiting, nil
	return group
}

func (a *appends) handOver() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.led = len(a.waiting) > 0; a.led {
		a.waiting[0].turn <- true
	}
}

// byRun orders calls so that those which can share a run are neighbours. Calls
// that are under way together have no order to keep.
func byRun(a, b *appendCall) int {
	return cmp.Or(cmp.Compare(a.Mailbox, b.Mailbox), cmp.Compare(a.Tenant, b.Tenant), cmp.Compare(a.TTL, b.TTL))
}

// appendGroup gives each call its result, and returns when all are synced.
func (s *Store) appendGroup(group []*appendCall) {
	slices.SortStableFunc(group, byRun)
	lowDisk := s.kv.CheckSpace()
	for rest := group; len(rest) > 0; {
		n, bytes := 0, 0
		for ; n < len(rest) && bytes < maxAppendBytes; n++ {
			for _, m := range rest[n].Messages {
				bytes += len(m)
			}
		}
		calls := rest[:n]
		admit := func(tx *txn) error {
			for left := calls; len(left) > 0; {
				left = s.appendRun(tx, left, lowDisk)
			}
			s.trimSentIDs(tx, calls[0].limits)
			return nil
		}
		var err error
		if rest = rest[n:]; len(rest) > 0 {
			_, err = s.apply(admit)
		} else {
			err = s.update(admit) // Its sync covers those before it.
		}
		if err != nil {
			for _, c := range group {
				c.duplicates, c.err = nil, err
			}
			return
		}
	}
}

// appendRun admits the leading calls that can share a run, and returns the rest.
func (s *Store) appendRun(tx *txn, calls []*appendCall, lowDisk error) []*appendCall {
	first, n, messages := calls[0], 0, 0
	for ; n < len(calls) && byRun(first, calls[n]) == 0; n++ {
		messages += len(calls[n].Messages)
	}
	in, used := s.newIntake(tx, s.out, first.Tenant, first.Mailbox, messages), s.out.usage(first.Mailbox, lowDisk)
	for _, c := range calls[:n] {
		before := len(in.messages)
		if c.duplicates, c.err = c.Admit(c.limits, used, in); c.err != nil {
			in.truncate(before)
		}
		for _, m := range in.messages[before:] {
			used.Messages, used.InLane, used.Bytes = used.Messages+1, used.InLane+1, used.Bytes+m.Size()
		}
	}
	for messages, ids := range in.runs() {
		s.lastTag = queue.NextTag(s.lastTag, tx.now, s.host.Uint64())
		s.out.add(tx, first.Mailbox, runHead{
			epoch: tx.Epoch(), tag: s.lastTag, tenant: first.Tenant, sentAt: tx.now, deadline: tx.now.Add(first.TTL),
		}, messages, ids)
	}
	return calls[n:]
}
