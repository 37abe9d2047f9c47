package replica

import (
	"context"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/fedrelay/fedrelay/internal/incident"
	"github.com/fedrelay/fedrelay/internal/wire"
)

const (
	// reofferDelay is how long a declined offer, or a failure of the store,
	// stops the shipping if nothing else changes.
	reofferDelay = 15 * time.Second
	// maxAuditsAsked bounds the audits that a peer has waiting, for each collection.
	maxAuditsAsked = 4
)

// A contact is one collection on one session.
type contact struct {
	session *session
	c       *collection
	peer    string

	again       chan struct{} // the peer asks for a new offer
	auditing    chan struct{} // held by the one audit that may run
	auditsAsked chan struct{}

	intake   intake   // belongs to the goroutine that answers requests
	standing standing // guarded by c.mu
}

// standing is how replication with a member stands, on one link.
type standing struct {
	// plan is set while the member has accepted this relay's offer under it.
	plan *plan
	// problem says why it has not. Both are empty while an offer is under way.
	problem  string
	mismatch bool

	acked   uint64 // the change number of the member's cursor
	full    bool
	granted bool // the member takes this domain for a writer
	refused uint64
	// proven is [Member.Proven]. It is known from the first accepted offer on.
	proven uint64
	known  bool

	// The other direction: how far the member's feed has been applied, and
	// where it ended when it was offered.
	received, offered uint64
	supplied, stalled bool
}

func newContact(n *session, c *collection) *contact {
	k := &contact{
		session: n, c: c, peer: n.peer,
		again: make(chan struct{}, 1), auditing: make(chan struct{}, 1), auditsAsked: make(chan struct{}, maxAuditsAsked),
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.contacts[k.peer] = append(c.contacts[k.peer], k)
	return k
}

// leave takes the contact out of its collection, once its session has ended.
func (k *contact) leave(ctx context.Context) {
	c := k.c
	if s := k.look(); s.known {
		c.report(ctx, c.saveProven(ctx, k.peer, func(saved uint64) uint64 {
			if c.contact(k.peer) != k {
				return saved // A newer link knows better.
			}
			return s.proven
		}))
	}
	c.mu.Lock()
	c.contacts[k.peer] = slices.DeleteFunc(c.contacts[k.peer], func(other *contact) bool { return other == k })
	last := len(c.contacts[k.peer]) == 0
	if last {
		delete(c.contacts, k.peer)
	}
	c.mu.Unlock()
	c.moved.Notify()
	if last {
		k.clearIncidents()
	}
}

// contact returns the newest contact with a member, or nil.
func (c *collection) contact(domain string) *contact {
	c.mu.Lock()
	defer c.mu.Unlock()
	if all := c.contacts[domain]; len(all) > 0 {
		return all[len(all)-1]
	}
	return nil
}

// suppliers returns the members in reach whose feeds have been applied as far as
// they reached when they were offered.
func (c *collection) suppliers() (domains []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for domain, all := range c.contacts {
		if all[len(all)-1].standing.supplied {
			domains = append(domains, domain)
		}
	}
	return domains
}

func (k *contact) look() standing {
	k.c.mu.Lock()
	defer k.c.mu.Unlock()
	return k.standing
}

func (k *contact) update(fn func(*standing)) {
	k.c.mu.Lock()
	fn(&k.standing)
	k.c.mu.Unlock()
	k.c.moved.Notify()
}

// await returns the standing once done is true of it, or patience or ctx ends.
func (k *contact) await(ctx context.Context, patience time.Duration, done func(standing) bool) standing {
	timeout := time.After(patience)
	for {
		moved := k.c.moved.Next()
		s := k.look()
		if done(s) {
			return s
		}
		select {
		case <-moved:
		case <-timeout:
			return s
		case <-ctx.Done():
			return s
		}
	}
}

// within returns a context that also ends with the session.
func (k *contact) within(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	stop := context.AfterFunc(k.session.ctx, cancel)
	return ctx, func() { stop(); cancel() }
}

func (k *contact) call(ctx context.Context, req *wire.RecordsRequest) (*wire.RecordsReply, error) {
	req.Collection = k.c.name
	return k.session.calls.call(ctx, req)
}

// setIncident shows a condition until the next accepted offer or the link's end.
func (k *contact) setIncident(kind incident.Kind, detail string) {
	k.c.cfg.Incidents.Set(k.c.incident(kind, "link "+k.peer), detail)
}

func (k *contact) clearIncidents() {
	k.c.cfg.Incidents.Clear(k.c.incident(incident.Replication, "link "+k.peer))
	k.c.cfg.Incidents.Clear(k.c.incident(incident.Unauthorized, "link "+k.peer))
}

// run offers the collection to the peer and ships it, and starts again whenever
// either side's configuration changes.
func (k *contact) run(ctx context.Context, again bool) error {
	for ctx.Err() == nil {
		replanned := k.c.replanned.Next()
		p := k.c.plan()
		k.update(func(s *standing) { s.plan, s.problem, s.mismatch, s.full = nil, "", false, false })

		round, stop := context.WithCancel(ctx)
		group, round := errgroup.WithContext(round)
		if ask := again; p.sharedWith(k.peer) {
			group.Go(func() error { return k.keepOffering(round, p, ask) })
		}
		select {
		case <-replanned:
			again = true
			k.clearIncidents()
		case <-k.again:
			// An offer of this side's that asked for one in return may have
			// been cut short, but the peer has just made one anyway.
			again = k.c.plan() != p
		case <-round.Done():
		}
		stop()
		if err := group.Wait(); errors.Is(err, wire.ErrProtocol) {
			return err
		}
	}
	return ctx.Err()
}

// keepOffering returns when ctx ends or the peer breaks the protocol.
func (k *contact) keepOffering(ctx context.Context, p *plan, again bool) error {
	for ; ; again = false {
		err := k.supply(ctx, p, again)
		if errors.Is(err, wire.ErrProtocol) || ctx.Err() != nil {
			return err
		}
		problem, mismatch := "this replica is out of service", ""
		if declined, ok := errors.AsType[*declinedError](err); ok {
			problem = declined.Error()
			if declined.frame.GetCause() == wire.RecordsDecline_CAUSE_MISMATCH {
				mismatch = p.mismatch(k.peer, declined.frame.GetTerms())
			}
		} else {
			k.c.report(ctx, err)
		}
		if mismatch != "" {
			problem = mismatch
			k.setIncident(incident.Replication, mismatch)
		}
		k.update(func(s *standing) { s.plan, s.problem, s.mismatch = nil, problem, mismatch != "" })
		if !sleep(ctx, reofferDelay) {
			return ctx.Err()
		}
	}
}

// supply makes one offer and, if it is accepted, ships and audits until either fails.
func (k *contact) supply(ctx context.Context, p *plan, again bool) error {
	state, err := k.c.state(ctx)
	if err != nil {
		return err
	}
	reply, err := k.call(ctx, &wire.RecordsRequest{Body: &wire.RecordsRequest_Offer{Offer: &wire.RecordsOffer{
		Terms: p.terms(), Writer: p.writes(p.self), Head: state.Head.Change, Again: again,
	}}})
	if err != nil {
		return err
	}
	welcome := reply.GetWelcome()
	if welcome == nil {
		return wire.Violation("an offer got no welcome")
	}
	// A cursor that is empty, forged or from a lost history gets the whole feed.
	from, _, err := k.c.resume(ctx, welcome.GetCursor(), k.peer)
	if err != nil {
		return err
	}
	k.update(func(s *standing) {
		s.plan, s.problem, s.mismatch, s.full, s.granted = p, "", false, false, welcome.GetWriter()
		s.acknowledge(from, welcome.GetRefused())
	})
	k.clearIncidents()
	// A member that was restored has less than it once proved. That must be
	// saved now, or a crash would leave Confirm vouching for it.
	if err := k.c.saveProven(ctx, k.peer, func(saved uint64) uint64 { return min(saved, k.look().proven) }); err != nil {
		return err
	}

	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return newShipper(k, p, from, state.Head.Change).run(ctx) })
	group.Go(func() error { return k.auditRegularly(ctx, p, state.Head.Change) })
	return group.Wait()
}

// acknowledge notes where the member's cursor is.
func (s *standing) acknowledge(change, refused uint64) {
	s.acked, s.refused, s.proven, s.known = change, refused, 0, true
	if s.granted && refused == 0 && s.plan.writes(s.plan.self) {
		s.proven = change
	}
}

func (c *collection) saveProven(ctx context.Context, domain string, revise func(saved uint64) uint64) error {
	member, err := c.store.Member(ctx, domain)
	if err != nil {
		return err
	}
	if proven := revise(member.Proven); proven != member.Proven {
		_, err = c.commit(ctx, func(tx Tx) error {
			tx.SetProven(domain, proven)
			return nil
		})
	}
	return err
}
