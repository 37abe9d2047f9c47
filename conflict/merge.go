package conflict

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math/big"
	"slices"
	"unicode/utf8"
)

// A Merge combines two values of a [DomainMerge] collection into one. It must
// not change its arguments, and fails if, and only if, it cannot read one.
//
// Every member merges for itself, so a Merge must be deterministic, commutative,
// associative and idempotent, byte for byte. Merging a value with itself gives
// its canonical form. [CheckMerge] tests all of that.
type Merge func(a, b []byte) ([]byte, error)

// The names of the built-in merges.
const (
	// MergeSet is the union of JSON arrays of strings, sorted.
	MergeSet = "set"
	// MergeMaxMap keeps the greatest integer for each name in JSON objects.
	// An integer is any that fits in 64 bits, signed or unsigned.
	MergeMaxMap = "max-map"
)

func builtinMerge(name string) Merge {
	switch name {
	case MergeSet:
		return mergeSets
	case MergeMaxMap:
		return mergeMaxMaps
	}
	return nil
}

// mergeHint tells the author of an unreadable value what was expected.
func mergeHint(name string) string {
	switch name {
	case MergeSet:
		return ": it must be a JSON array of strings"
	case MergeMaxMap:
		return ": it must be a JSON object of 64-bit integers"
	}
	return ""
}

var errUnreadable = errors.New("unreadable value")

// call turns a panic into an error: values come from peers, and one that trips
// an embedding program's merge must not end the process at every read.
func (m Merge) call(a, b []byte) (merged []byte, err error) {
	defer func() {
		if recover() != nil {
			merged, err = nil, fmt.Errorf("%w: the merge panicked", errUnreadable)
		}
	}()
	return m(a, b)
}

func mergeSets(a, b []byte) ([]byte, error) {
	union := []string{}
	for _, value := range [][]byte{a, b} {
		var members []*string // Pointers, or null would pass for "".
		if !utf8.Valid(value) || json.Unmarshal(value, &members) != nil || members == nil {
			return nil, errUnreadable
		}
		for _, member := range members {
			if member == nil {
				return nil, errUnreadable
			}
			union = append(union, *member)
		}
	}
	slices.Sort(union)
	return compactJSON(slices.Compact(union))
}

func mergeMaxMaps(a, b []byte) ([]byte, error) {
	const longest = len("-9223372036854775808")
	greatest := map[string]*big.Int{}
	for _, value := range [][]byte{a, b} {
		var fields map[string]json.RawMessage
		if !utf8.Valid(value) || json.Unmarshal(value, &fields) != nil || fields == nil {
			return nil, errUnreadable
		}
		for name, digits := range fields {
			if len(digits) > longest {
				return nil, errUnreadable
			}
			n, ok := new(big.Int).SetString(string(digits), 10)
			if !ok || !n.IsInt64() && !n.IsUint64() {
				return nil, errUnreadable
			}
			if old := greatest[name]; old == nil || n.Cmp(old) > 0 {
				greatest[name] = n
			}
		}
	}
	return compactJSON(greatest)
}

func compactJSON[T []string | map[string]*big.Int](v T) ([]byte, error) {
	var buf bytes.Buffer
	enc := json.NewEncoder(&buf)
	enc.SetEscapeHTML(false)
	err := enc.Encode(v)
	return bytes.TrimSuffix(buf.Bytes(), []byte("\n")), err
}
