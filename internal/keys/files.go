package keys

import (
	"bytes"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"

	"github.com/fedrelay/fedrelay/internal/host"
)

const keyringBlock = "FEDRELAY KEYRING"

// NewMaster returns a new master key, and the contents of its file.
func NewMaster(h host.Host) (Key, []byte) {
	k := random(h)
	return k, FormatMaster(k)
}

// FormatMaster returns the contents of a master key's file.
func FormatMaster(k Key) []byte { return []byte(base64.StdEncoding.EncodeToString(k[:]) + "\n") }

// NewKeyring returns the contents of a new keyring, wrapped by master.
func NewKeyring(h host.Host, master Key) []byte {
	secret := random(h)
	wrapped := keyringSealer(h, master).Seal(nil, secret[:], nil)
	return pem.EncodeToMemory(&pem.Block{Type: keyringBlock, Bytes: wrapped})
}

// NewToken returns the contents of a new admin.token.
func NewToken(h host.Host) []byte {
	k := random(h)
	return []byte("fr_" + base64.RawURLEncoding.EncodeToString(k[:]) + "\n")
}

// LoadMaster reads a master key.
func LoadMaster(h host.Host, path string) (Key, error) {
	text, err := h.ReadFile(path)
	if err != nil {
		return Key{}, fmt.Errorf("read the master key: %w; put your copy there, as no backup holds it", err)
	}
	b, err := base64.StdEncoding.DecodeString(string(bytes.TrimSpace(text)))
	if err != nil || len(b) != len(Key{}) {
		return Key{}, fmt.Errorf("%s is not a master key (32 bytes in base64); put back the file that init made", path)
	}
	return Key(b), nil
}

// LoadRing reads the master key, and unwraps the keyring with it.
func LoadRing(h host.Host, masterPath, keyringPath string) (*Ring, error) {
	master, err := LoadMaster(h, masterPath)
	if err != nil {
		return nil, err
	}
	text, err := ReadKeyring(h, keyringPath)
	if err != nil {
		return nil, err
	}
	ring, err := OpenRing(h, master, text)
	if errors.Is(err, ErrBrokenSeal) {
		return nil, fmt.Errorf("wrong master key: %s does not open %s; use the master key that this relay was made with", masterPath, keyringPath)
	} else if err != nil {
		return nil, fmt.Errorf("%s %w", keyringPath, err)
	}
	return ring, nil
}

// ReadKeyring returns the contents of a keyring file.
func ReadKeyring(h host.Host, path string) ([]byte, error) {
	text, err := h.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("read the keyring: %w; put it back, or restore a backup", err)
	}
	return text, nil
}

// OpenRing unwraps the contents of a keyring file.
func OpenRing(h host.Host, master Key, text []byte) (*Ring, error) {
	wrapped, err := decodePEM(text, keyringBlock)
	if err != nil {
		return nil, err
	}
	secret, err := keyringSealer(h, master).Open(nil, wrapped, nil)
	if err != nil || len(secret) != len(Key{}) {
		return nil, ErrBrokenSeal
	}
	return NewRing(Key(secret), h.Rand), nil
}

// LoadToken reads an API token.
func LoadToken(h host.Host, path string) (string, error) {
	const shortest = 16
	text, err := h.ReadFile(path)
	if err != nil {
		return "", fmt.Errorf("read the API token: %w; put it back, or write a new random one there", err)
	}
	token := bytes.TrimSpace(text)
	if len(token) < shortest || bytes.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return "", fmt.Errorf("%s must hold one token of at least %d printable ASCII characters, and nothing else", path, shortest)
	}
	return string(token), nil
}

func keyringSealer(h host.Host, master Key) *Sealer {
	return NewSealer(master.Derive("keyring"), h.Rand)
}

func random(h host.Host) (k Key) {
	h.Fill(k[:])
	return k
}

func decodePEM(text []byte, kind string) ([]byte, error) {
	block, _ := pem.Decode(text)
	if block == nil || block.Type != kind {
		return nil, fmt.Errorf("holds no %s block; put back the file that init made", kind)
	}
	return block.Bytes, nil
}
