// Package keys holds a relay's secrets and the few primitives built on them.
//
// The master key wraps the keyring. The keyring holds one permanent secret,
// from which every MAC key, keyed hash and key-wrapping key is derived, so
// that rotating the master key changes nothing in any store.
package keys

import (
	"crypto/hkdf"
	"crypto/sha256"
	"io"
)

// Key is a symmetric key.
type Key [32]byte

// Derive returns an independent key for each purpose.
func (k Key) Derive(purpose string) Key {
	b, err := hkdf.Expand(sha256.New, k[:], "fedrelay "+purpose, len(k))
	if err != nil {
		panic(err) // Only a bad length fails.
	}
	return Key(b)
}

// Ring is the permanent secret, unwrapped.
type Ring struct {
	secret Key
	rand   io.Reader
}

// NewRing returns the ring for a secret. Nonces are read from rand.
func NewRing(secret Key, rand io.Reader) *Ring { return &Ring{secret, rand} }

// Key returns the relay's permanent key for a purpose.
func (r *Ring) Key(purpose string) Key { return r.secret.Derive(purpose) }

// MAC returns the relay's permanent MAC for a purpose.
func (r *Ring) MAC(purpose string) *MAC { return NewMAC(r.Key(purpose)) }

// Sealer returns the relay's permanent sealer for a purpose.
func (r *Ring) Sealer(purpose string) *Sealer { return NewSealer(r.Key(purpose), r.rand) }
