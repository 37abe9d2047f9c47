package server

import (
	"bytes"
	"slices"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/fedrelay/fedrelay/relay/apiv1"
)

// FuzzRequests holds the counting of a request's items against the decoders
// that it guards: however a list is written, one over the limit never gets
// through. A request is a start, an item many times over, and an end.
func FuzzRequests(f *testing.F) {
	f.Add([]byte(`{"receipts":[`), []byte(`"a",`), []byte(`"\",["]}`))
	f.Add([]byte(`{"mailbox":"]\\","messages":[`), []byte(`{},`), []byte(`{"id":"a","headers":{"b":"c"}}]}`))
	f.Add([]byte("\x12\x00"), []byte("\x0a\x00"), []byte("\x0a\x01a"))

	f.Fuzz(func(t *testing.T, start, item, end []byte) {
		item = item[:min(len(item), 16)]
		for _, request := range []proto.Message{new(apiv1.SendRequest), new(apiv1.AckRequest)} {
			for _, codec := range []struct {
				guarded, plain func([]byte, proto.Message) error
			}{
				{decodeBinary, proto.Unmarshal}, {decodeJSON, protojson.Unmarshal},
			} {
				if codec.plain(slices.Concat(start, item, item, end), request) != nil {
					continue // Long inputs are too slow to spend on the decoders' own errors.
				}
				err := codec.guarded(slices.Concat(start, bytes.Repeat(item, maxItems), end), request)
				if longest := longestDecodedList(request); err == nil && longest > maxItems {
					t.Fatalf("a list of %d items got through", longest)
				}
			}
		}
	})
}

func longestDecodedList(m proto.Message) (longest int) {
	for field, value := range m.ProtoReflect().Range {
		if field.IsList() {
			longest = max(longest, value.List().Len())
		}
	}
	return longest
}
