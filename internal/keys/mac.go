package keys

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"hash"
	"sync"
)

// Sum is a MAC or a keyed hash.
type Sum [16]byte

// MAC is HMAC-SHA-256 cut to 128 bits. It serves as the keyed hash too, and
// is safe for concurrent use.
type MAC struct {
	states sync.Pool // of *macState
}

type macState struct {
	hash    hash.Hash
	scratch []byte
}

// NewMAC returns the MAC under key.
func NewMAC(key Key) *MAC {
	return &MAC{states: sync.Pool{New: func() any {
		return &macState{hash: hmac.New(sha256.New, key[:])}
	}}}
}

// Sum returns the MAC of a list of short strings. Each goes in with its
// length, so no two lists give the same input.
func (m *MAC) Sum(parts ...[]byte) Sum {
	s, _ := m.states.Get().(*macState)
	defer m.states.Put(s)
	b := s.scratch[:0]
	for _, p := range parts {
		b = append(binary.AppendUvarint(b, uint64(len(p))), p...)
	}
	s.hash.Reset()
	s.hash.Write(b)
	s.scratch = s.hash.Sum(b[:0])
	return Sum(s.scratch)
}

// Verify reports, in constant time, whether sum is the MAC of parts.
func (m *MAC) Verify(sum []byte, parts ...[]byte) bool {
	want := m.Sum(parts...)
	return hmac.Equal(sum, want[:])
}
