package keys

import (
	"bytes"
	"crypto/ed25519"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"slices"

	"github.com/fedrelay/fedrelay/internal/host"
)

const identityBlock = "PRIVATE KEY"

// Identity is the keys that peers pin: the one in use and, during a rotation,
// its successor. They share a file, so that each step of a rotation is one
// atomic write.
type Identity []ed25519.PrivateKey

// NewIdentity returns the contents of a new identity.key.
func NewIdentity(h host.Host) []byte { return Identity{}.Extended(h).Format() }

// Extended returns the identity with a new key at its end.
func (id Identity) Extended(h host.Host) Identity {
	seed := random(h)
	return append(slices.Clip(id), ed25519.NewKeyFromSeed(seed[:]))
}

// Format returns the contents of identity.key: each key in PKCS #8.
func (id Identity) Format() (text []byte) {
	for _, key := range id {
		der, err := x509.MarshalPKCS8PrivateKey(key)
		if err != nil {
			panic(err) // Only an unknown type of key fails.
		}
		text = append(text, pem.EncodeToMemory(&pem.Block{Type: identityBlock, Bytes: der})...)
	}
	return text
}

// Public returns the public keys, in order.
func (id Identity) Public() []ed25519.PublicKey {
	public := make([]ed25519.PublicKey, len(id))
	for i, key := range id {
		public[i] = ed25519.PublicKey(key[ed25519.SeedSize:])
	}
	return public
}

// Without returns the identity without the keys that are retired.
func (id Identity) Without(retired func(ed25519.PublicKey) bool) Identity {
	return slices.DeleteFunc(slices.Clone(id), func(key ed25519.PrivateKey) bool { return retired(ed25519.PublicKey(key[ed25519.SeedSize:])) })
}

// LoadIdentity reads every key in identity.key, retired or not.
func LoadIdentity(h host.Host, path string) (id Identity, _ error) {
	text, err := h.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("read the identity key: %w; put it back, or restore a backup", err)
	}
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		parsed, err := x509.ParsePKCS8PrivateKey(block.Bytes)
		key, ok := parsed.(ed25519.PrivateKey)
		if err != nil || !ok || block.Type != identityBlock {
			return nil, fmt.Errorf("%s holds something that is not an Ed25519 key in PKCS #8; put back the file that init made", path)
		}
		if slices.ContainsFunc(id, func(other ed25519.PrivateKey) bool { return key.Equal(other) }) {
			return nil, fmt.Errorf("%s holds one key twice; remove the copy", path)
		}
		id = append(id, key)
	}
	if len(id) == 0 || len(id) != bytes.Count(text, []byte("-----BEGIN")) {
		return nil, fmt.Errorf("%s is cut short, or holds no %s block; put back the file that init made", path, identityBlock)
	}
	return id, nil
}
