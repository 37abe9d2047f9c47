package backup

import (
	"encoding/binary"
	"fmt"
	"io"

	"github.com/fedrelay/fedrelay/internal/keys"
)

// Writer writes a backup, holding one chunk of it at a time.
type Writer struct {
	out           io.Writer
	chunker       chunker
	plain, sealed []byte
}

// NewWriter starts a backup that opens with master, which is not in it.
func NewWriter(out io.Writer, h Header, master keys.Key, rand io.Reader) (*Writer, error) {
	e := &envelope{Version: Version, Relay: h.Relay, Created: h.Created.UnixMicro()}
	copy(e.Domain[:], h.Domain)
	if _, err := io.ReadFull(rand, e.Salt[:]); err != nil {
		return nil, err
	}
	e.KeyCheck = e.key(master, "check")
	encoded, _ := e.encode()
	_, err := out.Write(encoded)
	return &Writer{out: out, chunker: newChunker(e, master, rand), plain: make([]byte, 0, chunkBytes)}, err
}

// Add appends an item: its type, the lengths of its name and its value, and those.
func (w *Writer) Add(item Item) error {
	if len(item.Name) > maxNameBytes || !item.Type.fits(uint64(len(item.Value))) {
		return fmt.Errorf("%.64q is too large for a backup", item.Name)
	}
	head := append(make([]byte, 0, 1+2*binary.MaxVarintLen32), byte(item.Type))
	head = binary.AppendUvarint(binary.AppendUvarint(head, uint64(len(item.Name))), uint64(len(item.Value)))
	for _, b := range [...][]byte{head, item.Name, item.Value} {
		for len(b) > 0 {
			n := min(len(b), chunkBytes-len(w.plain))
			if w.plain, b = append(w.plain, b[:n]...), b[n:]; len(w.plain) == chunkBytes {
				if err := w.flush(0); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// Finish ends the backup. Without it, what was written reads as cut short.
func (w *Writer) Finish() error { return w.flush(lastChunk) }

func (w *Writer) flush(last uint32) error {
	word := last | uint32(len(w.plain))
	w.sealed = w.chunker.sealer.Seal(binary.BigEndian.AppendUint32(w.sealed[:0], word), w.plain, w.chunker.place(word))
	w.plain = w.plain[:0]
	_, err := w.out.Write(w.sealed)
	return err
}
