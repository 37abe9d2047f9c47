package recordstore

import (
	"context"
	"encoding/binary"

	"github.com/fedrelay/fedrelay/internal/kv"
	"github.com/fedrelay/fedrelay/internal/replica"
)

// Only the parts of the 16 ranges at storedDepth are kept up by writes, so a
// transaction of any size rewrites at most 16 small rows for each owner. The
// root is added up from them. Deeper ranges, which are asked for only where
// replicas differ, are added up from at most a 256th of the index.
const storedDepth = 1

func (s *store) Digests(_ context.Context, ranges []replica.Range) ([]replica.Parts, replica.State, error) {
	all := make([]replica.Parts, len(ranges))
	state, err := s.view(func(tx *kv.Tx) error {
		for i, r := range ranges {
			all[i] = s.parts(tx, r)
		}
		return nil
	})
	return all, state, err
}

func (s *store) parts(tx *kv.Tx, r replica.Range) (parts replica.Parts) {
	switch {
	case r.Depth < storedDepth:
		for i := range parts {
			for _, digest := range s.parts(tx, r.Part(i)) {
				parts[i].Add(digest)
			}
		}
	case r.Depth == storedDepth:
		if b, ok := tx.Get(s.digestKey(r)); ok {
			f := tx.Fields(b)
			for i := range parts {
				copy(parts[i].Sum[:], f.Bytes())
				parts[i].Keys = f.Uint()
			}
		}
	default:
		for key, value := range tx.Scan(s.indexBounds(&r)) {
			bucket := binary.BigEndian.Uint16(key[bucketOffset:])
			parts[r.PartOf(bucket)].Add(replica.Digest{Sum: decodePointer(tx, value).fingerprint, Keys: 1})
		}
	}
	return parts
}

func (s *store) digestKey(r replica.Range) []byte {
	return append(s.ownerKey(digestTable, r.Owner), byte(r.Prefix))
}

func encodeParts(b kv.Row, parts *replica.Parts) kv.Row {
	for i := range parts {
		b = b.Bytes(parts[i].Sum[:]).Uint(parts[i].Keys)
	}
	return b
}
