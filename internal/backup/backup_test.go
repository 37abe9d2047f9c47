package backup

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/fedrelay/fedrelay/internal/keys"
)

var (
	master = keys.Key{1}
	header = Header{Domain: "a.example", Relay: keys.Sum{2}, Created: time.Date(2030, 1, 2, 3, 4, 5, 0, time.UTC)}
)

func write(t testing.TB, items []Item) []byte {
	var out bytes.Buffer
	w, err := NewWriter(&out, header, master, rand.NewChaCha8([32]byte{}))
	for _, item := range items {
		err = errors.Join(err, w.Add(item))
	}
	if err = errors.Join(err, w.Finish()); err != nil {
		t.Fatal(err)
	}
	return out.Bytes()
}

func read(file []byte, master keys.Key) (items []Item, err error) {
	r, err := NewReader(bytes.NewReader(file))
	if err == nil {
		err = r.Unlock(master)
	}
	for err == nil {
		var item Item
		if item, err = r.Next(); errors.Is(err, io.EOF) && r.Header == header {
			return items, nil
		} else if err == nil {
			items = append(items, Item{item.Type, bytes.Clone(item.Name), bytes.Clone(item.Value)})
		}
	}
	return items, err
}

func equal(a, b []Item) bool {
	return slices.EqualFunc(a, b, func(a, b Item) bool {
		return a.Type == b.Type && bytes.Equal(a.Name, b.Name) && bytes.Equal(a.Value, b.Value)
	})
}

func sample(valueBytes int) []Item {
	return []Item{{File, []byte("f"), []byte("text")}, {Store, []byte("s"), nil}, KindItem("n", 1), {Key, []byte("k"), nil}, {Row, []byte("r"), make([]byte, valueBytes)}}
}

func TestItemsSurviveEveryChunkBoundary(t *testing.T) {
	for size := chunkBytes - 40; size < chunkBytes; size++ {
		want := slices.Concat(sample(size), sample(2*chunkBytes))
		for _, want := range [][]Item{want, want[:5]} {
			if got, err := read(write(t, want), master); err != nil || !equal(got, want) {
				t.Fatalf("with a value of %d bytes: got %d items, %v", size, len(got), err)
			}
		}
	}
}

func TestEveryCutAndEveryFlippedByteIsNoticed(t *testing.T) {
	file := write(t, sample(10))
	for i := range file {
		if _, err := read(file[:i], master); i > 0 && !errors.Is(err, ErrCut) {
			t.Errorf("cut at %d: got %v", i, err)
		}
		flipped := bytes.Clone(file)
		flipped[i] ^= 1
		// Damage must never be blamed on the key.
		if _, err := read(flipped, master); err == nil || errors.Is(err, ErrWrongKey) {
			t.Errorf("flipped at %d: got %v", i, err)
		}
	}
}

func TestEachCauseIsNamed(t *testing.T) {
	file := write(t, sample(3*chunkBytes))
	const chunk = 4 + chunkBytes + keys.SealOverhead
	start := len(magic) + binary.Size(envelope{}) + sha256.Size
	head, first, second, rest := file[:start], file[start:start+chunk], file[start+chunk:start+2*chunk], file[start+2*chunk:]
	e, _ := readEnvelope(bytes.NewReader(file))
	e.Created++
	redated, _ := e.encode()
	for name, c := range map[string]struct {
		file []byte
		key  keys.Key
		want error
	}{
		"empty":              {nil, master, ErrNotBackup},
		"something else":     {[]byte("domain = 'a.example'"), master, ErrNotBackup},
		"newer":              {[]byte(magic + "\x00\x02"), master, ErrNewer},
		"wrong key":          {file, keys.Key{}, ErrWrongKey},
		"cut between chunks": {file[:start+chunk], master, ErrCut},
		"chunks swapped":     {slices.Concat(head, second, first, rest), master, ErrDamaged},
		"chunk missing":      {slices.Concat(head, first, rest), master, ErrDamaged},
		"header rewritten":   {slices.Concat(redated, file[start:]), master, ErrDamaged},
		"bytes after":        {slices.Concat(file, []byte{0}), master, ErrDamaged},
	} {
		if _, err := read(c.file, c.key); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
}

// FuzzRead takes its input twice: as a file, and as what a file's chunks hold,
// which no mutation of sealed bytes would reach.
func FuzzRead(f *testing.F) {
	want := sample(10)
	f.Add(write(f, want))
	f.Add([]byte("\x01\x01\x04ftext\x02\x01\x00s\x04\x01\xff\xff\xff\xff\x03r"))
	f.Fuzz(func(t *testing.T, input []byte) {
		if got, err := read(input, master); err == nil && !equal(got, want) {
			t.Fatalf("a forged backup was read as %v", got)
		}
		var out bytes.Buffer
		w, err := NewWriter(&out, header, master, rand.NewChaCha8([32]byte{}))
		w.plain = input[:min(len(input), chunkBytes)]
		if err = errors.Join(err, w.Finish()); err != nil {
			t.Fatal(err)
		}
		items, err := read(out.Bytes(), master)
		if err != nil && !errors.Is(err, ErrMalformed) {
			t.Fatalf("got %v, want items or a malformed one", err)
		}
		if again, err := read(write(t, items), master); err != nil || !equal(again, items) {
			t.Fatalf("%v came back as %v, %v", items, again, err)
		}
	})
}
