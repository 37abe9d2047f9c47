package peerstore

import (
	"encoding/binary"
	"iter"
	"runtime"
)

// idIndex says which blocks may hold an id, in about 11 bytes for each. It keeps
// 38 bits of the hash and 32 of the block's number, so each answer is only a
// candidate. It is in shards so that growing one is a short pause.
type idIndex [64]idShard

// idShard is a hash table with linear probing. A slot is a fingerprint above a
// block's number; zero is empty.
type idShard struct {
	slots []uint64
	used  int
}

// slotsPerLine is how many fit in a line of the cache.
const slotsPerLine = 8

func (x *idIndex) locate(id idHash) (shard *idShard, fingerprint uint64) {
	return &x[int(id[4])%len(x)], uint64(max(1, binary.BigEndian.Uint32(id[:])))
}

func (x *idIndex) insert(id idHash, block uint64) {
	s, fingerprint := x.locate(id)
	if s.used*8 >= len(s.slots)*7 {
		s.resize()
	}
	s.put(fingerprint<<32 | uint64(uint32(block)))
}

// prefetch brings the slots for some ids into the processor's cache. Its loads
// depend on nothing, so their misses overlap, where those of lookups would not.
func (x *idIndex) prefetch(entries []idEntry) {
	var sum uint64
	for i := range entries {
		if s, fingerprint := x.locate(entries[i].id); s.used > 0 {
			home := s.home(fingerprint)
			sum += s.slots[home] + s.slots[min(home+slotsPerLine, len(s.slots)-1)]
		}
	}
	runtime.KeepAlive(sum)
}

// candidates yields the low 32 bits of the number of each block that may hold id.
func (x *idIndex) candidates(id idHash) iter.Seq[uint32] {
	return func(yield func(uint32) bool) {
		s, fingerprint := x.locate(id)
		if s.used == 0 {
			return
		}
		for i := s.home(fingerprint); s.slots[i] != 0; i = s.after(i) {
			if s.slots[i]>>32 == fingerprint && !yield(uint32(s.slots[i])) {
				return
			}
		}
	}
}

func (x *idIndex) remove(id idHash, block uint64) {
	s, fingerprint := x.locate(id)
	if s.used == 0 {
		return
	}
	hole, want := s.home(fingerprint), fingerprint<<32|uint64(uint32(block))
	for ; s.slots[hole] != want; hole = s.after(hole) {
		if s.slots[hole] == 0 {
			return
		}
	}
	// Move back each later slot whose probe would otherwise end at the hole.
	for i := s.after(hole); s.slots[i] != 0; i = s.after(i) {
		if s.distance(s.home(s.slots[i]>>32), i) >= s.distance(hole, i) {
			s.slots[hole], hole = s.slots[i], i
		}
	}
	s.slots[hole] = 0
	if s.used--; len(s.slots) > 4*s.used+64 {
		s.resize()
	}
}

func (s *idShard) put(slot uint64) {
	i := s.home(slot >> 32)
	for s.slots[i] != 0 {
		i = s.after(i)
	}
	s.slots[i] = slot
	s.used++
}

func (s *idShard) resize() {
	old := s.slots
	*s = idShard{slots: make([]uint64, s.used*8/5+8)}
	for _, slot := range old {
		if slot != 0 {
			s.put(slot)
		}
	}
}

func (s *idShard) home(fingerprint uint64) int { return int(fingerprint * uint64(len(s.slots)) >> 32) }

func (s *idShard) after(i int) int {
	if i++; i == len(s.slots) {
		return 0
	}
	return i
}

func (s *idShard) distance(from, to int) int {
	if to < from {
		to += len(s.slots)
	}
	return to - from
}
