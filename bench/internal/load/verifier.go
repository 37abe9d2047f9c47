package load

import "fmt"

// verifier proves that no message is repeated and, unless told otherwise, that
// none is skipped. A loss at the very end shows only in the flow's count.
type verifier struct {
	// next is each lane's lowest sequence number that has not arrived.
	next []uint64
	// early holds what has arrived beyond that. It is nil where order matters.
	early map[stamp]bool
}

func newVerifier(w Workload) verifier {
	v := verifier{next: make([]uint64, w.lanes())}
	if w.Unordered {
		v.early = map[stamp]bool{}
	}
	return v
}

func (v verifier) accept(s stamp) error {
	if int(s.lane) >= len(v.next) {
		return fmt.Errorf("a message arrived for lane %d, which was never used", s.lane)
	}
	s.due = 0
	switch next := v.next[s.lane]; {
	case s.sequence < next || v.early[s]:
		return fmt.Errorf("message %d of lane %d was repeated", s.sequence, s.lane)
	case s.sequence > next && v.early == nil:
		return fmt.Errorf("message %d of lane %d is lost or out of order: %d arrived in its place", next, s.lane, s.sequence)
	case s.sequence > next:
		v.early[s] = true
		return nil
	}
	for s.sequence++; v.early[s]; s.sequence++ {
		delete(v.early, s)
	}
	v.next[s.lane] = s.sequence
	return nil
}
