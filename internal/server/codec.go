package server

import (
	"bytes"
	"context"
	"errors"
	"io"
	"strings"

	"connectrpc.com/connect/v2/connectproto"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/fedrelay/fedrelay/internal/refusal"
	"github.com/fedrelay/fedrelay/internal/wire"
)

// A few bytes of a request can decode into a hundred, so its items are counted
// while it is still bytes.
const (
	maxRequestBytes = 16 << 20
	// maxItems bounds each of a request's own lists: messages, mutations, receipts.
	maxItems = 10_000
	// maxNested bounds all that they hold. It leaves room for maxItems messages
	// with every field and 64 headers.
	maxNested = 70 * maxItems
)

func errTooManyBytes() error {
	return refusal.Errorf(refusal.TooLarge, "the request is over %d MiB; split it into several calls", maxRequestBytes>>20)
}

func errTooManyItems() error {
	return refusal.Errorf(refusal.TooLarge, "the request has more than %d items; split it into several calls", maxItems)
}

type binaryCodec struct{ *connectproto.BinaryCodec }

func newBinaryCodec() binaryCodec { return binaryCodec{connectproto.NewBinaryCodec()} }

func (binaryCodec) UnmarshalRead(_ context.Context, src io.Reader, msg any) error {
	return decode(src, msg, decodeBinary)
}

type jsonCodec struct{ *connectproto.JSONCodec }

func newJSONCodec() jsonCodec { return jsonCodec{connectproto.NewJSONCodec()} }

func (jsonCodec) UnmarshalRead(_ context.Context, src io.Reader, msg any) error {
	return decode(src, msg, decodeJSON)
}

func decode(src io.Reader, msg any, unmarshal func([]byte, proto.Message) error) error {
	request, ok := msg.(proto.Message)
	if !ok {
		return connectproto.ErrNotProtoMessage
	}
	// Connect has the whole request in a buffer already, which saves a copy.
	if buffer, ok := src.(*bytes.Buffer); ok {
		return unmarshal(buffer.Bytes(), request)
	}
	b, err := io.ReadAll(src)
	if err != nil {
		return err
	}
	return unmarshal(b, request)
}

// transcode carries a message within the process by way of its encoding, so
// that nothing gets in which could not have come over the network.
func transcode(dst, src any) error {
	from, fromOK := src.(proto.Message)
	to, toOK := dst.(proto.Message)
	if !fromOK || !toOK {
		return connectproto.ErrNotProtoMessage
	}
	b, err := proto.Marshal(from)
	switch {
	case err != nil:
		return err
	case !strings.HasSuffix(string(proto.MessageName(to)), "Request"):
		return proto.Unmarshal(b, to)
	case len(b) > maxRequestBytes:
		return errTooManyBytes()
	}
	return decodeBinary(b, to)
}

func decodeBinary(b []byte, request proto.Message) error {
	const smallestItem = 2 // a tag and a length
	schema := request.ProtoReflect().Descriptor()
	if len(b) > smallestItem*maxItems && longestList(b, schema) > maxItems ||
		len(b) > smallestItem*maxNested && wire.CountItems(b, schema, maxNested) > maxNested {
		return errTooManyItems()
	}
	return proto.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(b, request)
}

// longestList returns how often the most frequent field occurs in b. It leaves
// malformed input to the decoder.
func longestList(b []byte, schema protoreflect.MessageDescriptor) int {
	fields := schema.Fields()
	counts, longest := make([]int, fields.Len()), 0
	for len(b) > 0 && longest <= maxItems {
		number, _, n := protowire.ConsumeField(b)
		if n < 0 {
			break
		}
		b = b[n:]
		if field := fields.ByNumber(number); field != nil {
			counts[field.Index()]++
			longest = max(longest, counts[field.Index()])
		}
	}
	return longest
}

func decodeJSON(b []byte, request proto.Message) error {
	if len(b) == 0 {
		return errors.New("the body is empty; send {} for a request without fields")
	}
	if tooManyJSONItems(b) {
		return errTooManyItems()
	}
	return protojson.Unmarshal(b, request)
}

// tooManyJSONItems counts the commas outside strings. It leaves malformed input
// to the decoder, which stops at the first byte that the two read differently.
func tooManyJSONItems(b []byte) bool {
	const listDepth = 2 // inside the request, and inside one of its fields
	depth, items, nested := 0, 0, 0
	for i := 0; i < len(b) && items <= maxItems && nested <= maxNested; i++ {
		switch b[i] {
		case '"':
			for i++; i < len(b) && b[i] != '"'; i++ {
				if b[i] == '\\' {
					i++
				}
			}
		case '{', '[':
			if depth++; depth == listDepth {
				items = 1
			}
		case '}', ']':
			depth--
		case ',':
			if nested++; depth == listDepth {
				items++
			}
		}
	}
	return items > maxItems || nested > maxNested
}
