package keys

import (
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/fedrelay/fedrelay/internal/host"
)

// A keyring file has a PEM block for each master key that opens it, oldest
// first: one, or more during a rotation.
const (
	keyringBlock = "FEDRELAY KEYRING"
	masterHeader = "Master-Key"
)

// Keyring is a keyring file, opened.
type Keyring struct {
	*Ring
	// Master is the key that opened it.
	Master Key
	own    int // the block that it opened
	blocks []*pem.Block
}

// NewKeyring returns the contents of a new keyring, wrapped by master.
func NewKeyring(h host.Host, master Key) []byte { return NewRing(random(h), h.Rand).Wrap(master) }

// Wrap returns the contents of a keyring file that master alone opens.
func (r *Ring) Wrap(master Key) []byte {
	return pem.EncodeToMemory(&pem.Block{
		Type: keyringBlock, Headers: map[string]string{masterHeader: master.Name()},
		Bytes: NewSealer(master.Derive("keyring"), r.rand).Seal(nil, r.secret[:], nil),
	})
}

// With returns the contents of the file with next as its newest key.
func (k *Keyring) With(next Key) (text []byte) {
	for _, block := range k.blocks {
		if block.Headers[masterHeader] != next.Name() {
			text = append(text, pem.EncodeToMemory(block)...)
		}
	}
	return append(text, k.Wrap(next)...)
}

// Others names the other keys that open it: those from before Master, and after.
func (k *Keyring) Others() (older, newer []string) {
	return names(k.blocks[:k.own]), names(k.blocks[k.own+1:])
}

func names(blocks []*pem.Block) (all []string) {
	for _, block := range blocks {
		name := block.Headers[masterHeader]
		if name == "" || strings.Trim(name, "0123456789abcdef") != "" {
			name = "(unnamed)"
		}
		all = append(all, name)
	}
	return all
}

// LoadKeyring reads the master key, and opens the keyring with it.
func LoadKeyring(h host.Host, masterPath, keyringPath string) (*Keyring, error) {
	master, err := LoadMaster(h, masterPath)
	if err != nil {
		return nil, err
	}
	text, err := ReadKeyring(h, keyringPath)
	if err != nil {
		return nil, err
	}
	k, err := openKeyring(h, master, text)
	switch {
	case errors.Is(err, ErrBrokenSeal):
		if now, err := LoadMaster(h, masterPath); err == nil && now != master { // A rotation ended between the two reads.
			return LoadKeyring(h, masterPath, keyringPath)
		}
		return nil, fmt.Errorf("wrong master key: %s is the key %s, and %s opens with %s; put that one there",
			masterPath, master.Name(), keyringPath, strings.Join(names(keyringBlocks(text)), " or "))
	case err != nil:
		return nil, fmt.Errorf("%s %w", keyringPath, err)
	}
	return k, nil
}

// LoadRing is LoadKeyring for the secret alone.
func LoadRing(h host.Host, masterPath, keyringPath string) (*Ring, error) {
	k, err := LoadKeyring(h, masterPath, keyringPath)
	if err != nil {
		return nil, err
	}
	return k.Ring, nil
}

// ReadKeyring returns the contents of a keyring file.
func ReadKeyring(h host.Host, path string) ([]byte, error) {
	text, err := h.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("read the keyring: %w; put it back, or restore a backup", err)
	}
	return text, nil
}

// OpenRing unwraps the contents of a keyring file. A wrong key is [ErrBrokenSeal].
func OpenRing(h host.Host, master Key, text []byte) (*Ring, error) {
	k, err := openKeyring(h, master, text)
	if err != nil {
		return nil, err
	}
	return k.Ring, nil
}

func openKeyring(h host.Host, master Key, text []byte) (*Keyring, error) {
	blocks, sealer := keyringBlocks(text), NewSealer(master.Derive("keyring"), h.Rand)
	for i, block := range blocks {
		if secret, err := sealer.Open(nil, block.Bytes, nil); err == nil && len(secret) == len(Key{}) {
			return &Keyring{Ring: NewRing(Key(secret), h.Rand), Master: master, own: i, blocks: blocks}, nil
		}
	}
	if len(blocks) == 0 || slices.Contains(names(blocks), master.Name()) {
		return nil, errors.New("is damaged, or is not a keyring; put back a copy, or move it aside and restore a backup")
	}
	return nil, ErrBrokenSeal
}

func keyringBlocks(text []byte) (blocks []*pem.Block) {
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		if block.Type == keyringBlock {
			blocks = append(blocks, block)
		}
	}
	return blocks
}
