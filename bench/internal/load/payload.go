package load

import (
	"crypto/subtle"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"hash/crc32"
	"math/rand/v2"
	"time"
)

// A payload is a checksum, a stamp and random bytes. The stamp is masked with
// the first of those, or its zeros would be a gift to a compressor.
const (
	stampAt    = 4
	stampBytes = 20
	maskAt     = stampAt + stampBytes

	idBytes = 16 // before hex
)

// stamp is what the consumer needs to check and time a message.
type stamp struct {
	lane     uint32
	sequence uint64
	due      time.Duration // since the flow was made
}

func (s stamp) seal(payload []byte) {
	field := payload[stampAt:maskAt]
	binary.LittleEndian.PutUint32(field, s.lane)
	binary.LittleEndian.PutUint64(field[4:], s.sequence)
	binary.LittleEndian.PutUint64(field[12:], uint64(s.due))
	subtle.XORBytes(field, field, payload[maskAt:])
	binary.LittleEndian.PutUint32(payload, crc32.ChecksumIEEE(payload[stampAt:]))
}

func readStamp(payload []byte) (stamp, error) {
	if len(payload) < maskAt+stampBytes || binary.LittleEndian.Uint32(payload) != crc32.ChecksumIEEE(payload[stampAt:]) {
		return stamp{}, errors.New("a payload arrived damaged")
	}
	var field [stampBytes]byte
	subtle.XORBytes(field[:], payload[stampAt:maskAt], payload[maskAt:])
	return stamp{
		lane:     binary.LittleEndian.Uint32(field[:]),
		sequence: binary.LittleEndian.Uint64(field[4:]),
		due:      time.Duration(binary.LittleEndian.Uint64(field[12:])),
	}, nil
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
