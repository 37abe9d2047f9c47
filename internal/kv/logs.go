package kv

import (
	"bytes"
	"slices"

	"github.com/cockroachdb/pebble/v2"
)

// SetLogs names the large tables that are written at one end and deleted at the
// other. They get files of their own, which then overlap no others, so that
// Pebble moves them down its levels where it would otherwise rewrite them.
func (s *Store) SetLogs(tables ...string) {
	var bounds [][]byte
	for _, table := range tables {
		bounds = append(bounds, Key(table), PrefixEnd(Key(table)))
	}
	slices.SortFunc(bounds, bytes.Compare)
	s.logBounds.Store(&bounds)
}

// fileEnd says where a file that starts at key must end. A store that takes in
// little is better off with few files.
func (s *Store) fileEnd(key []byte) (_ pebble.SpanPolicy, end []byte, _ error) {
	if bounds := s.logBounds.Load(); bounds != nil && s.written.Load() >= memTableBytes/2 {
		if i := slices.IndexFunc(*bounds, func(bound []byte) bool { return bytes.Compare(bound, key) > 0 }); i >= 0 {
			end = (*bounds)[i]
		}
	}
	return pebble.SpanPolicy{}, end, nil
}
