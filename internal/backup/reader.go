package backup

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/fedrelay/fedrelay/internal/keys"
)

// Reader reads a backup, holding one chunk and one item of it at a time.
type Reader struct {
	Header
	envelope    *envelope
	chunks      chunks
	plain       *bufio.Reader
	name, value bytes.Buffer
}

// NewReader reads the header, which is not authenticated until the first item.
func NewReader(in io.Reader) (*Reader, error) {
	e, err := readEnvelope(in)
	if err != nil {
		return nil, err
	}
	domain, _, _ := bytes.Cut(e.Domain[:], []byte{0})
	return &Reader{Header: Header{string(domain), e.Relay, time.UnixMicro(e.Created).UTC()}, envelope: e, chunks: chunks{in: in}}, nil
}

// Unlock must come before Next.
func (r *Reader) Unlock(master keys.Key) error {
	if r.envelope.key(master, "check") != r.envelope.KeyCheck {
		return ErrWrongKey
	}
	r.chunks.chunker = newChunker(r.envelope, master, nil)
	r.plain = bufio.NewReader(&r.chunks)
	return nil
}

// Next returns the next item, which is valid until the call after. It returns
// io.EOF only when the whole backup has been read and found intact.
func (r *Reader) Next() (Item, error) {
	first, err := r.plain.ReadByte()
	if err != nil {
		return Item{}, err
	}
	nameBytes, nameErr := binary.ReadUvarint(r.plain)
	valueBytes, valueErr := binary.ReadUvarint(r.plain)
	if errors.Join(nameErr, valueErr) != nil || nameBytes > maxNameBytes || !Type(first).fits(valueBytes) ||
		!r.field(&r.name, nameBytes) || !r.field(&r.value, valueBytes) {
		if r.chunks.err == nil || errors.Is(r.chunks.err, io.EOF) {
			return Item{}, fmt.Errorf("%w: an item is of no known type, or of the wrong size; write it again from the relay, or use another", ErrMalformed)
		}
		return Item{}, r.chunks.err
	}
	return Item{Type(first), r.name.Bytes(), r.value.Bytes()}, nil
}

// field grows its buffer as the bytes come, and not by what the length claims.
func (r *Reader) field(into *bytes.Buffer, size uint64) bool {
	into.Reset()
	_, err := io.CopyN(into, r.plain, int64(size))
	return err == nil
}

// chunks reads the contents of the chunks, each only once it is authenticated.
type chunks struct {
	in                  io.Reader
	chunker             chunker
	sealed, plain, left []byte
	err                 error // for after what is left
}

func (c *chunks) Read(b []byte) (int, error) {
	for len(c.left) == 0 {
		if c.err != nil {
			return 0, c.err
		}
		c.err = c.open()
	}
	n := copy(b, c.left)
	c.left = c.left[n:]
	return n, nil
}

func (c *chunks) open() error {
	var word uint32
	if err := binary.Read(c.in, binary.BigEndian, &word); err != nil {
		return cutShort(err)
	}
	size := int(word &^ lastChunk)
	if size > chunkBytes {
		return ErrDamaged
	}
	c.sealed = append(c.sealed[:0], make([]byte, size+keys.SealOverhead)...)
	_, err := io.ReadFull(c.in, c.sealed)
	if err != nil {
		return cutShort(err)
	}
	if c.plain, err = c.chunker.sealer.Open(c.plain[:0], c.sealed, c.chunker.place(word)); err != nil {
		return ErrDamaged
	}
	if c.left = c.plain; word&lastChunk == 0 {
		return nil
	}
	if _, err = io.ReadFull(c.in, make([]byte, 1)); err == nil {
		return ErrDamaged // Something follows the end.
	}
	return err
}

func cutShort(err error) error {
	if isEOF(err) {
		return ErrCut
	}
	return err
}
