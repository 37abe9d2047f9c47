package check

import (
	"slices"

	"github.com/fedrelay/fedrelay/relay/apiv1"
)

// checkTraces holds what the sender says of a message against what it can know.
func (m *mail) checkTraces(msg *message) {
	for _, t := range msg.traces {
		res, _ := t.res.(*apiv1.TraceResponse)
		switch reason := res.GetReason(); res.GetState() {
		case apiv1.OutboxState_OUTBOX_STATE_UNSPECIFIED:
			if msg.stored() < t.start && !m.senderMayForget(msg, t.end) {
				m.report("P1", "unsynced", "#%d: the sender does not know %v, which it had accepted or shipped by #%d", t.end, msg, msg.stored())
			}
		case apiv1.OutboxState_OUTBOX_STATE_DELIVERED:
			if m.refusable(msg) != "" && !m.mayPassUnseen(msg, t.end) {
				m.report("P2", "false trace", "#%d calls %v delivered, which is %s", t.end, msg, m.refusable(msg))
			}
		case apiv1.OutboxState_OUTBOX_STATE_FAILED_PERMANENT:
			expired := reason == "EXPIRED" && m.aged(msg.firstSent(), t.end, msg.from) >= msg.ttl
			if !expired && (reason == "" || reason != m.refusable(msg)) {
				m.report("P2", "false trace", "#%d calls %v dead for the reason %q", t.end, msg, reason)
			}
		default:
			if m.spared(msg.from, msg.to) && reason != "MAILBOX_FULL" && m.elapsed(msg.sends[len(msg.sends)-1].end, t.start) >= grace {
				m.report("P3", "bystander", "#%d: %v still waits, and nothing was done to either relay", t.end, msg)
			}
		}
	}
}

// mayPassUnseen reports whether the receiver's cursor can be past a message of
// which it has no record, when the sender offers it again. That takes a sender
// that was rolled back to before the message expired, or a receiver that has
// forgotten its refusal.
func (m *mail) mayPassUnseen(msg *message, by Moment) bool {
	from := msg.firstSent()
	return m.aged(from, by, msg.to) >= m.settings.MaxTTL ||
		m.wasRolledBack(msg.from, from, by) && (m.aged(from, by, msg.from) >= msg.ttl || m.wasRolledBack(msg.to, from, by))
}

// checkFates accounts for every message that a sender stored.
func (m *mail) checkFates() {
	type pair struct{ relay, peer string }
	// Status counts dead letters and does not name them. So those that are
	// known are taken off, and the rest must cover the messages that expired.
	known, expired := map[pair]uint64{}, map[pair][]*message{}
	for _, msg := range m.all {
		dead := msg.finalState(m.audited) == apiv1.OutboxState_OUTBOX_STATE_FAILED_PERMANENT
		if dead {
			known[pair{msg.from, msg.to}]++
		}
		m.checkSenderNoticed(msg)
		switch {
		case dead, msg.stored() == never, len(msg.removals) > 0:
		case m.lostWithDisk(msg), m.mayPassUnseen(msg, never) && m.wasRolledBack(msg.from, msg.firstSent(), never):
		case m.aged(msg.firstSent(), never, msg.from, msg.to) >= min(msg.ttl, m.settings.MaxTTL):
			expired[pair{msg.to, msg.from}] = append(expired[pair{msg.to, msg.from}], msg)
		default:
			m.report("P2", "lost", "%v was stored by #%d, and is neither acknowledged by a consumer nor dead", msg, msg.stored())
		}
	}
	for p, missing := range expired {
		receiver, sender := m.peer(p.relay, p.peer), m.peer(p.peer, p.relay)
		counted := receiver.GetDeadLetters() + receiver.GetDeadLettersDropped() + sender.GetDeadLettersDropped()
		if receiver.GetDeadLettersDropped() == 0 {
			counted -= min(counted, known[p])
		}
		if uint64(len(missing)) > counted {
			m.report("P2", "lost", "%d messages may have expired, such as %v, and only %d dead letters can be theirs", len(missing), missing[0], counted)
		}
	}
}

// finalState returns what the audit traced.
func (msg *message) finalState(audited Moment) apiv1.OutboxState {
	if n := len(msg.traces); n > 0 && msg.traces[n-1].start > audited {
		return stateOf(msg.traces[n-1])
	}
	return apiv1.OutboxState_OUTBOX_STATE_UNSPECIFIED
}

// lostWithDisk reports whether a rollback can have taken the only copy of a
// message. If it was the receiver's, both sides must have said so.
func (m *mail) lostWithDisk(msg *message) bool {
	from := msg.firstSent()
	// A send after the rollback stores the message anew.
	stored := msg.stored()
	for _, s := range msg.sends {
		if !s.unanswered() && len(m.undoing(msg.from, from, stored, s.start)) > 0 {
			from, stored = s.start, s.end
		}
	}
	if slices.ContainsFunc(m.undoing(msg.from, from, stored, never), func(fault) bool { return msg.arrived() == never }) {
		if m.aged(from, never, msg.from, msg.to) < msg.ttl {
			m.checkAnnounced(msg.from, msg.to, msg, "was lost")
		}
		return true
	}
	from = msg.firstSent()
	senderIntact := !m.wasRolledBack(msg.from, from, never)
	causes := slices.DeleteFunc(m.undoing(msg.to, from, msg.arrived(), never), func(f fault) bool {
		return senderIntact && len(msg.sends) == 1 && m.queuedAfter(msg, f.at) && len(m.between(msg.to, f.at, never, rolledBack)) == 1
	})
	if len(causes) == 0 {
		return false
	}
	// Each side's knowledge is on its disk, where another rollback can take it.
	mayHaveExpired := m.aged(from, never, msg.from, msg.to) >= msg.ttl
	if !mayHaveExpired && causes[0].store != "" {
		m.checkAnnounced(msg.to, msg.from, msg, "was lost")
	} else if !mayHaveExpired && !m.wasRolledBack(msg.from, 0, never) && len(m.between(msg.to, 0, never, rolledBack)) == 1 {
		for _, in := range []incident{{msg.to, "rollback", "peers/" + msg.from}, {msg.from, "rollback", "peers/" + msg.to}} {
			if !m.told(in, causes[0].at) {
				m.report("P2", "silent loss", "%v was lost in the rollback at #%d, and %s has no incident about it", msg, causes[0].at, in.relay)
			}
		}
	}
	return true
}

// queuedAfter reports whether the sender still held a message when every ack
// from before a moment had reached it.
func (m *mail) queuedAfter(msg *message, at Moment) bool {
	return slices.ContainsFunc(msg.traces, func(t *call) bool {
		state := stateOf(t)
		return m.elapsed(at, t.start) >= grace && (state == apiv1.OutboxState_OUTBOX_STATE_PENDING ||
			state == apiv1.OutboxState_OUTBOX_STATE_IN_FLIGHT || state == apiv1.OutboxState_OUTBOX_STATE_FAILED_RETRYABLE)
	})
}

// checkSenderNoticed demands an incident of a sender that was rolled back to
// before a message, if its ledger or the receiver remembers that far.
func (m *mail) checkSenderNoticed(msg *message) {
	from := msg.firstSent()
	rollbacks := m.between(msg.from, from, never, rolledBack)
	if len(rollbacks) != 1 || len(msg.sends) > 1 || msg.stored() > rollbacks[0].at {
		return
	}
	// The copy was made some time after To, and before the next call began.
	f := rollbacks[0]
	if f.Unfinished || f.store != "" || f.To >= from || (f.To > 0 && m.elapsed(f.To, from) == 0) {
		return
	}
	ledgerKnows := !f.Ledger && m.marked(msg.from, from, msg.stored())
	peerKnows := msg.offered() < f.at && !m.wasRolledBack(msg.to, from, never) && len(m.between(msg.from, 0, never, rolledBack)) == 1
	if in := (incident{msg.from, "rollback", "peers/" + msg.to}); (ledgerKnows || peerKnows) && !m.told(in, f.at) {
		m.report("P2", "silent loss", "%s was rolled back at #%d to before %v, and has no incident about it", msg.from, f.at, msg)
		m.raised[in] = append(m.raised[in], never) // Once is enough.
	}
}
