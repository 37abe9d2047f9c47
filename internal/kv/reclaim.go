package kv

import (
	"context"
	"time"
)

// Pebble gives deleted bytes back as later writes push them through its
// levels. After a backlog has drained there are none, so the engine compacts a
// store once deleting has calmed down. It does that only if half of the store's
// size has been deleted since the last time, which bounds the cost per byte.
const (
	minGarbageBytes = 4 << 20
	// Deleting has calmed down when an interval sees less than calmBytes of it.
	reclaimInterval = 3 * time.Second
	calmBytes       = 1 << 20
)

// addGarbage counts the bytes that a transaction deleted.
func (s *Store) addGarbage(bytes int64) {
	if bytes > 0 && s.garbage.Add(bytes) >= minGarbageBytes {
		s.engine.include(s.engine.littered, s, true)
	}
}

func (e *Engine) reclaim(ctx context.Context) {
	seen := map[*Store]int64{}
	for tick := time.Tick(reclaimInterval); ; {
		select {
		case <-ctx.Done():
			return
		case <-tick:
		}
		e.relieve(ctx)
		for _, s := range e.members(e.littered) {
			garbage := s.garbage.Load()
			if garbage-seen[s] >= calmBytes || ctx.Err() != nil {
				seen[s] = garbage
				continue
			}
			e.include(e.littered, s, false)
			if delete(seen, s); garbage >= s.DiskBytes()/2 {
				s.garbage.Add(-garbage)
				_ = s.compact(ctx) // If it lacked room, relieve takes over.
			}
		}
	}
}

func (s *Store) compact(ctx context.Context) error {
	if err := s.begin(); err != nil {
		return err
	}
	db := s.db
	s.addUsers(1)
	s.end()
	defer s.addUsers(-1)
	// A compaction that fails has been through backgroundError already.
	return db.Compact(ctx, []byte{0}, []byte{0xff}, true)
}
