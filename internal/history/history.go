// Package history names the points in a store's life, so that a store can be
// shown to have lost one.
//
// Each start begins a random epoch, and a store remembers how far each of its
// epochs got. A position is therefore either in a store's history or not,
// however much was written after a rollback.
package history

import (
	"encoding/binary"
	"fmt"

	"github.com/fedrelay/fedrelay/internal/keys"
)

// Epoch is one stretch of a store's life. Epochs have no order.
type Epoch uint64

func (e Epoch) String() string { return fmt.Sprintf("%016x", uint64(e)) }

// Position is a store's state after a change. Change numbers rise across
// epochs. The zero position, an empty store, is in every history.
type Position struct {
	Epoch  Epoch
	Change uint64
}

const positionBytes = 16

// Append appends p's encoding to b.
func (p Position) Append(b []byte) []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(b, uint64(p.Epoch)), p.Change)
}

// Cut decodes the position at the start of b.
func Cut(b []byte) (p Position, rest []byte, ok bool) {
	if len(b) < positionBytes {
		return Position{}, nil, false
	}
	return Position{Epoch(binary.BigEndian.Uint64(b)), binary.BigEndian.Uint64(b[8:])}, b[positionBytes:], true
}

// Signer issues one store's positions to those who must not invent them.
type Signer struct{ mac *keys.MAC }

// NewSigner returns the signer for the store named subject.
func NewSigner(ring *keys.Ring, subject string) Signer {
	return Signer{ring.MAC("position " + subject)}
}

// Sign returns p with the relay's MAC. Only a synced position may be signed:
// one that a power cut took away would later prove a rollback.
func (s Signer) Sign(p Position) []byte {
	b := p.Append(make([]byte, 0, positionBytes+len(keys.Sum{})))
	sum := s.mac.Sum(b)
	return append(b, sum[:]...)
}

// Verify returns the position in signed, if this signer issued it.
func (s Signer) Verify(signed []byte) (Position, bool) {
	p, sum, ok := Cut(signed)
	if !ok || !s.mac.Verify(sum, signed[:positionBytes]) {
		return Position{}, false
	}
	return p, true
}
