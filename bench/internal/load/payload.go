package load

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"hash/crc32"
	"math/rand/v2"
	"time"
)

// A payload is a checksum, a stamp and random bytes. The first of those seed a
// mask for the stamp, or its zeros would be a gift to a compressor.
const (
	laneAt, sequenceAt, dueAt = 4, 8, 16
	seedAt, minSize           = 24, 32

	idBytes = 16 // before hex
)

// stamp is what the consumer needs to check and time a message.
type stamp struct {
	lane     uint32
	sequence uint64
	due      time.Duration // since the flow was made
}

// masked is its own inverse.
func (s stamp) masked(payload []byte) stamp {
	mask := rand.NewPCG(binary.LittleEndian.Uint64(payload[seedAt:]), 0)
	return stamp{s.lane ^ uint32(mask.Uint64()), s.sequence ^ mask.Uint64(), s.due ^ time.Duration(mask.Uint64())}
}

func (s stamp) seal(payload []byte) {
	s = s.masked(payload)
	binary.LittleEndian.PutUint32(payload[laneAt:], s.lane)
	binary.LittleEndian.PutUint64(payload[sequenceAt:], s.sequence)
	binary.LittleEndian.PutUint64(payload[dueAt:], uint64(s.due))
	binary.LittleEndian.PutUint32(payload, crc32.ChecksumIEEE(payload[laneAt:]))
}

func readStamp(payload []byte) (stamp, error) {
	if len(payload) < minSize || binary.LittleEndian.Uint32(payload) != crc32.ChecksumIEEE(payload[laneAt:]) {
		return stamp{}, errors.New("a payload arrived damaged")
	}
	return stamp{
		lane:     binary.LittleEndian.Uint32(payload[laneAt:]),
		sequence: binary.LittleEndian.Uint64(payload[sequenceAt:]),
		due:      time.Duration(binary.LittleEndian.Uint64(payload[dueAt:])),
	}.masked(payload), nil
}

// generator makes one producer's batches. It competes with the servers for the
// processor, so it uses the same memory for each, and one string for all ids.
type generator struct {
	random   *rand.PCG
	size     int
	batch    []Message
	payloads []byte
	ids      []byte
}

func newGenerator(w Workload) *generator {
	return &generator{
		random: rand.NewPCG(rand.Uint64(), rand.Uint64()), //nolint:gosec // No secret.
		size:   w.Size, batch: make([]Message, w.Batch),
		payloads: make([]byte, w.Batch*w.Size+8), ids: make([]byte, w.Batch*idBytes+8),
	}
}

// next returns count messages with random ids and payloads, stamped from first on.
func (g *generator) next(count int, first stamp) []Message {
	ids, payloads := hex.EncodeToString(g.fill(g.ids, count*idBytes)), g.fill(g.payloads, count*g.size)
	for i := range count {
		g.batch[i] = Message{ids[i*2*idBytes:][:2*idBytes], payloads[i*g.size:][:g.size]}
		first.seal(g.batch[i].Payload)
		first.sequence++
	}
	return g.batch[:count]
}

// fill randomises the first n bytes of a buffer, and up to 7 more.
func (g *generator) fill(buffer []byte, n int) []byte {
	for i := 0; i < n; i += 8 {
		binary.LittleEndian.PutUint64(buffer[i:], g.random.Uint64())
	}
	return buffer[:n]
}
