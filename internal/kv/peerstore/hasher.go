package peerstore

import (
	"crypto/aes"
	"crypto/cipher"

	"github.com/fedrelay/fedrelay/internal/keys"
	"github.com/fedrelay/fedrelay/internal/kv"
)

type (
	idHash [16]byte // of tenant, mailbox and id
	digest [8]byte  // of a whole message
)

// hasher is the keyed hash of ids and messages, twice for each message on each
// side, and so built for speed: GHASH, a universal hash, followed by one block
// of AES under another key, which makes it a pseudorandom function. Its output
// is stored only inside sealed values. It is not safe for concurrent use.
type hasher struct {
	ghash   cipher.AEAD
	finish  cipher.Block
	scratch []byte
	nonce   [12]byte // constant: GCM serves only as a way to reach GHASH
	sum     [16]byte
}

func newHasher(key keys.Key) *hasher {
	block := func(purpose string) cipher.Block {
		k := key.Derive(purpose)
		b, err := aes.NewCipher(k[:])
		if err != nil {
			panic(err) // Only a bad key length fails.
		}
		return b
	}
	ghash, err := cipher.NewGCM(block("ghash"))
	if err != nil {
		panic(err) // Only a bad block size fails.
	}
	return &hasher{ghash: ghash, finish: block("finish")}
}

func idScope(tenant, mailbox string) []byte { return kv.Row{}.Text(tenant).Text(mailbox) }

func (h *hasher) id(scope, id []byte) idHash {
	h.scratch = append(append(h.scratch[:0], scope...), id...)
	return h.hash(h.scratch)
}

func (h *hasher) digest(message []byte) digest {
	sum := h.hash(message)
	return digest(sum[:])
}

func (h *hasher) hash(b []byte) [16]byte {
	h.finish.Encrypt(h.sum[:], h.ghash.Seal(h.sum[:0], h.nonce[:], nil, b))
	return h.sum
}
