package hostile

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/klauspost/compress/zstd"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/fedrelay/fedrelay/internal/wire"
)

const compressed = 1 << 31

func header(size uint32) []byte { return binary.BigEndian.AppendUint32(nil, size) }

func framed(flags uint32, body []byte) []byte {
	return append(header(flags|uint32(len(body))), body...)
}

// bomb is a zstd frame of n blocks, each 128 KiB of zeros in four bytes. It
// states the given size, or none if that is zero.
func bomb(n int, stated uint32) []byte {
	z := []byte{0x28, 0xb5, 0x2f, 0xfd, 0x00, 0x38} // the magic number, and a window of one block
	if stated > 0 {
		z[4] = 0x80
		z = binary.LittleEndian.AppendUint32(z, stated)
	}
	for i := range n {
		block := uint32(128<<10)<<3 | 1<<1
		if i == n-1 {
			block |= 1
		}
		z = binary.LittleEndian.AppendUint32(z, block)
	}
	return z
}

// spoiled is a good batch with one thing changed.
func spoiled(change func(*wire.Batch, *wire.Run)) []byte {
	batch := batchOf(1, nil, "a")
	change(batch, batch.GetRuns()[0])
	b, _ := proto.Marshal(batch)
	return framed(0, b)
}

func TestMalformedFramesEndTheLinkAndStoreNothing(t *testing.T) {
	zeros, _ := zstd.NewReader(nil, zstd.WithDecoderConcurrency(1))
	defer zeros.Close()
	if b, err := zeros.DecodeAll(bomb(2, 256<<10), nil); err != nil || len(b) != 256<<10 {
		t.Fatalf("a small bomb gives %d bytes: %v", len(b), err)
	}
	empties := bytes.Repeat([]byte{0, 0, 0}, 1024)
	cases := []struct {
		sent []byte
		told string
	}{
		{header(compressed - 1), "over the limit"},
		{header(wire.MaxFrameBytes + 1), "over the limit"},
		{append(header(100), "only this"...), "cut short"},
		{header(100)[:2], "cut short"},
		{framed(0, []byte{0xff, 0xff}), "does not decode"},
		{framed(compressed, []byte("not zstd")), "must state a size"},
		{framed(compressed, bomb(8192, 1<<30)), "must state a size"},
		{framed(compressed, bomb(8192, 0)), "must state a size"},
		{framed(compressed, bomb(8192, mib)), "does not decompress"},
		{framed(compressed, bytes.Repeat(bomb(8, mib), 1024)), "does not decompress"},
		{framed(0, bytes.Repeat([]byte{0x0a, 0}, mib/2)), "items"},
		{spoiled(func(_ *wire.Batch, r *wire.Run) { r.Messages = nil }), "no messages"},
		{spoiled(func(_ *wire.Batch, r *wire.Run) { r.Messages = []byte{200, 1, 'a'} }), "cut short"},
		{spoiled(func(_ *wire.Batch, r *wire.Run) { r.Messages = bytes.Repeat(empties, 2) }), "too many messages"},
		{spoiled(func(b *wire.Batch, r *wire.Run) { r.Messages, b.Runs = empties, slices.Repeat(b.Runs, 10) }), "more than 10000"},
		{spoiled(func(_ *wire.Batch, r *wire.Run) { r.First.Epoch = 0 }), "out of range"},
		{spoiled(func(_ *wire.Batch, r *wire.Run) { r.First.Number = 1<<64 - 1 }), "out of range"},
		{spoiled(func(_ *wire.Batch, r *wire.Run) { r.Mailbox = "box\x1b[2J" }), "not a valid name"},
		{spoiled(func(_ *wire.Batch, r *wire.Run) { r.Tenant = strings.Repeat("t", 101) }), "not a valid name"},
		{spoiled(func(b *wire.Batch, _ *wire.Run) { b.Standing = &wire.Standing{Position: noise(65)} }), "position"},
	}
	play(t, "", func(s *stage) {
		for _, c := range cases {
			l := s.rogue.link()
			out, allocated := l.open(messagesStream), metric("/gc/heap/allocs:bytes")
			_, _ = out.raw.Write(c.sent) // The victim need not wait for all of it.
			s.must(out.raw.Close())
			s.mentions(l.closedWith(codeProtocol), c.told)
			if spent := metric("/gc/heap/allocs:bytes") - allocated; spent > 32*mib {
				s.T.Errorf("a frame of %d bytes cost %d MiB", len(c.sent), spent/mib)
			}
		}
		same(s, "messages stored", s.ofRogue().GetInbox(), 0)
	})
}

func TestStreamsOutOfPlaceEndTheLink(t *testing.T) {
	play(t, "", func(s *stage) {
		l, err := s.rogue.dial()
		s.must(err)
		l.open(messagesStream)
		s.mentions(l.closedWith(codeProtocol), "the first stream")

		l = s.rogue.link()
		l.open(controlStream)
		s.mentions(l.closedWith(codeProtocol), "a second control stream")

		l = s.rogue.link()
		l.open(messagesStream)
		l.open(messagesStream)
		s.mentions(l.closedWith(codeProtocol), "a second messages stream")

		l = s.rogue.link()
		s.must(l.control.Write(&wire.Heartbeat{Padding: make([]byte, mib)}))
		s.mentions(l.closedWith(codeProtocol), "at most 4096 bytes")

		l, err = s.rogue.dial()
		s.must(err)
		s.mentions(l.closedWith(codeFailed), "no hello within 15s")
	})
}

func TestNoVersionInCommon(t *testing.T) {
	play(t, "", func(s *stage) {
		s.rogue.hello.Versions = []uint32{7, 8}
		l, _ := s.rogue.tryLink()
		told := l.closedWith(codeFailed)
		s.mentions(told, "no protocol version in common", "[7 8]", "upgrade")
		s.Eventually("status says why", func() bool { return s.ofRogue().GetLastError() == told })
	})
}

func TestALaterReleaseIsUnderstood(t *testing.T) {
	extend := func(frames ...proto.Message) {
		for _, m := range frames {
			m.ProtoReflect().SetUnknown(protowire.AppendString(protowire.AppendTag(nil, 999, protowire.BytesType), "news"))
		}
	}
	play(t, "", func(s *stage) {
		s.rogue.hello.Versions = []uint32{3, 2, 1}
		extend(s.rogue.hello)
		l := s.rogue.link()
		// Far more than may be open at once, so each must have been let go.
		for i := range 60 {
			unknown := l.open(byte(100 + i))
			if i%2 == 0 {
				unknown.raw.CancelRead(0) // This kind of stream expects no answer.
			}
			s.must(unknown.Write(&wire.Heartbeat{Padding: noise(100)}))
			_ = unknown.Close() // The victim may have stopped it already.
		}
		batch := batchOf(1, nil, "a")
		extend(batch, batch.GetRuns()[0], batch.GetRuns()[0].GetFirst())
		same(s, "taken", l.deliver(l.open(messagesStream), batch).GetVerdicts()[0].GetTaken(), 1)
		same(s, "fetched", len(s.fetch()), 1)

		s.queue(0, "b")
		in, ack := l.accept(messagesStream), &wire.Ack{Verdicts: []*wire.Verdict{{Taken: 1}}}
		l.read(in, batch)
		extend(ack, ack.GetVerdicts()[0])
		s.must(in.Write(ack))
		s.Eventually("the ack counts", func() bool { return s.ofRogue().GetDelivered() == 1 })
		s.must(l.conn.Context().Err())
	})
}

// An operator's terminal shows status and the log, and must not obey a peer.
func TestAPeersTextsAreMadeHarmless(t *testing.T) {
	const trick = "\x1b[2J\x07\u202e<script>\r\nlevel=ERROR msg=forged\x9b"
	play(t, "", func(s *stage) {
		for i, say := range []func(text string){
			func(text string) {
				l := s.rogue.link()
				s.Eventually("the link is up", func() bool { return s.ofRogue().GetState() == "connected" })
				l.hangUp(text)
			},
			func(text string) {
				s.rogue.hello.Domain = strings.ToValidUTF8(text, "")
				l, _ := s.rogue.tryLink()
				l.closedWith(codeFailed)
			},
		} {
			marker := fmt.Sprint("text", i)
			say(marker + strings.Repeat(trick, 20))
			s.Eventually("status shows the text", func() bool { return strings.Contains(s.ofRogue().GetLastError(), marker) })
			if shown := s.ofRogue().GetLastError(); len(shown) > 2<<10 || strings.ContainsFunc(shown, unprintable) {
				s.T.Errorf("status shows %q", shown)
			}
			time.Sleep(time.Second)
		}
		s.mentions(string(s.Log()), "text0")
		for line := range strings.Lines(string(s.Log())) {
			if !strings.HasPrefix(line, "time=") || strings.ContainsFunc(strings.TrimSuffix(line, "\n"), unprintable) {
				s.T.Errorf("the log has %q", line)
			}
		}
	})
}

func unprintable(r rune) bool { return !strconv.IsPrint(r) }
