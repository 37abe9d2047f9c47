package hostile

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/fedrelay/fedrelay/internal/wire"
)

func TestAnAckSettlesOnlyWhatWasShipped(t *testing.T) {
	refusing := func(reason string, numbers ...uint64) (refused []*wire.Refusal) {
		for _, n := range numbers {
			refused = append(refused, &wire.Refusal{Number: n, Reason: reason})
		}
		return refused
	}
	play(t, "", func(s *stage) {
		l := s.rogue.link()
		s.must(l.accept(messagesStream).Write(&wire.Ack{Verdicts: []*wire.Verdict{{Taken: 3}}}))
		s.mentions(l.closedWith(codeProtocol), "answers no batch")

		s.queue(0, "a", "b", "c")
		const first = 1024
		for _, verdicts := range [][]*wire.Verdict{
			{},
			{{Taken: 3}, {Taken: 3}},
			{{Taken: 4}},
			{{Taken: 1<<32 - 1}},
			{{Taken: 2}},
			{{Outcome: 99, Taken: 3}},
			{{Outcome: wire.Outcome_OUTCOME_GAP}},
			{{Outcome: wire.Outcome_OUTCOME_FORK, Taken: 1}},
			{{Outcome: wire.Outcome_OUTCOME_BUSY, Taken: 3, Reason: "MAILBOX_FULL"}},
			{{Outcome: wire.Outcome_OUTCOME_BUSY, Taken: 1, Reason: "<b>\x1b[2J"}},
			{{Taken: 3, Refused: refusing("FORBIDDEN", first+3)}},
			{{Taken: 3, Refused: refusing("FORBIDDEN", first, first)}},
			{{Taken: 3, Refused: refusing("<b>\x1b[2J", first)}},
		} {
			l := s.rogue.link()
			in, batch := l.accept(messagesStream), new(wire.Batch)
			l.read(in, batch)
			same(s, "the first number", batch.GetRuns()[0].GetFirst().GetNumber(), first)
			s.must(in.Write(&wire.Ack{Verdicts: verdicts}))
			l.closedWith(codeProtocol)
			same(s, fmt.Sprint("queued after ", verdicts), s.ofRogue().GetQueued(), 3)
		}
		same(s, "shipped in the end", fmt.Sprint(idsOf(s.rogue.link().receive(3)...)), "[a b c]")
		s.Eventually("the queue drains", func() bool { return s.ofRogue().GetQueued() == 0 })
		same(s, "dead letters", s.ofRogue().GetDeadLetters(), 0)
	})
}

// A sender that was reverted to a VM snapshot gives old numbers to new messages,
// and the receiver takes them for retransmissions. The sender can tell from the
// cursor. Whether or not that is true, it must drop nothing on that ack's word.
func TestARevertedSenderRenumbersAndLosesNothing(t *testing.T) {
	for name, verdict := range map[string]func(first, second *wire.Stamp) *wire.Verdict{
		"the receiver sees it": func(first, _ *wire.Stamp) *wire.Verdict {
			return &wire.Verdict{Outcome: wire.Outcome_OUTCOME_FORK, Cursor: &wire.Stamp{Epoch: first.GetEpoch(), Number: first.GetNumber(), Tag: 1}}
		},
		"the cursor is on a number not yet given": func(_, second *wire.Stamp) *wire.Verdict {
			return &wire.Verdict{Taken: 2, Cursor: &wire.Stamp{Epoch: second.GetEpoch(), Number: 1 << 40, Tag: second.GetTag() + 1}}
		},
		"the cursor is on a number given to another message": func(_, second *wire.Stamp) *wire.Verdict {
			return &wire.Verdict{Taken: 2, Cursor: &wire.Stamp{Epoch: second.GetEpoch(), Number: second.GetNumber(), Tag: second.GetTag() + 1}}
		},
	} {
		t.Run(name, func(t *testing.T) {
			play(t, "", func(s *stage) {
				s.queue(0, "a", "b")
				s.queue(0, "c")
				l := s.rogue.link()
				in, batch := l.accept(messagesStream), new(wire.Batch)
				l.read(in, batch)
				first, second := batch.GetRuns()[0].GetFirst(), batch.GetRuns()[1].GetFirst()
				s.must(in.Write(&wire.Ack{Verdicts: []*wire.Verdict{verdict(first, second), {Taken: 1}}}))
				s.mentions(l.closedWith(codeFailed), "renumbered")
				s.mentions(strings.Join(s.victim.Incidents("rollback", "peers/rogue.example"), "\n"), "VM snapshot")

				s.queue(0, "d")
				runs := s.rogue.link().receive(4)
				same(s, "shipped again", fmt.Sprint(idsOf(runs...)), "[a b c d]")
				same(s, "a run in the old epoch", slices.ContainsFunc(runs, func(r *wire.Run) bool { return r.GetFirst().GetEpoch() == first.GetEpoch() }), false)
				s.Eventually("the queue drains", func() bool { return s.ofRogue().GetDelivered() == 4 })
			})
		})
	}
}

func TestAForgedPositionProvesNoRollback(t *testing.T) {
	play(t, "", func(s *stage) {
		l := s.rogue.link()
		genuine := l.deliver(l.open(messagesStream), batchOf(1, nil, "a")).GetStanding().GetPosition()
		forgeries := [][]byte{genuine, genuine[:16], noise(len(genuine)), noise(1000)}
		for _, i := range []int{0, 8} { // another epoch, and a later change
			forged := slices.Clone(genuine)
			forged[i] ^= 1
			forgeries = append(forgeries, forged)
		}
		for _, position := range forgeries {
			s.rogue.hello.Remembered = &wire.Standing{Position: position, Received: 1 << 40}
			l := s.rogue.link()
			l.deliver(l.open(messagesStream), batchOf(1, nil, "a"))
		}
		same(s, "incidents", len(s.victim.Status().GetIncidents()), 0)
		same(s, "delivered", len(s.fetch()), 1)
	})
}

func TestARunThatSkipsOrRewritesItsLaneIsNotTaken(t *testing.T) {
	play(t, "", func(s *stage) {
		l := s.rogue.link()
		out := l.open(messagesStream)
		outcome := func(batch *wire.Batch) wire.Outcome { return l.deliver(out, batch).GetVerdicts()[0].GetOutcome() }
		same(s, "the first run", outcome(batchOf(10, nil, "a")), wire.Outcome_OUTCOME_UNSPECIFIED)

		skips := batchOf(30, nil, "skips")
		skips.Runs[0].After = &wire.Stamp{Epoch: 1, Number: 20, Tag: 20}
		same(s, "after a message that never came", outcome(skips), wire.Outcome_OUTCOME_GAP)

		rewrites := batchOf(10, nil, "rewrites")
		rewrites.Runs[0].First.Tag++
		same(s, "another message under a taken number", outcome(rewrites), wire.Outcome_OUTCOME_FORK)

		reused := l.deliver(out, batchOf(40, []byte("other"), "a")).GetVerdicts()[0].GetRefused()
		same(s, "other content under a taken id", len(reused) == 1 && reused[0].GetReason() == "ID_REUSED", true)
		same(s, "in the mailbox", len(s.fetch()), 1)
	})
}

func TestAPeerIsWhoItsKeySays(t *testing.T) {
	play(t, "", func(s *stage) {
		s.rogue.poseAs(s.honest.Domain)
		s.rogue.hello.Domain = s.honest.Domain
		l, _ := s.rogue.tryLink()
		s.mentions(l.closedWith(codeFailed), `calls itself "honest.example"`)

		s.rogue.hello.Domain = s.rogue.domain
		l = s.rogue.link()
		l.deliver(l.open(messagesStream), batchOf(1, nil, "a"))
		same(s, "the sender", s.fetch()[0].GetFrom(), s.rogue.domain)
	})
}
