package kv

import (
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/fedrelay/fedrelay/internal/incident"
	"github.com/fedrelay/fedrelay/internal/refusal"
)

// Free space is measured again after this long, or this many bytes written.
const (
	spaceInterval = 250 * time.Millisecond
	spaceBytes    = 4 << 20
)

type space struct {
	written atomic.Int64 // since the last measurement

	mu       sync.Mutex
	measured time.Time
	shortage string // empty while there is room
}

// CheckSpace refuses with DISK_FULL while the disk is nearly full. A write that
// adds data asks first; one that frees space does not. It is cheap.
func (s *Store) CheckSpace() error { return s.engine.CheckSpace() }

// CheckSpace is that of every store.
func (e *Engine) CheckSpace() error {
	e.space.mu.Lock()
	defer e.space.mu.Unlock()
	if time.Since(e.space.measured) >= spaceInterval || e.space.written.Load() >= spaceBytes {
		e.space.written.Store(0)
		e.space.measured, e.space.shortage = time.Now(), e.shortage()
		if id := (incident.ID{Kind: incident.Capacity, Subject: "disk"}); e.space.shortage != "" {
			e.cfg.Incidents.Set(id, e.space.shortage)
		} else {
			e.cfg.Incidents.Clear(id)
		}
	}
	if e.space.shortage != "" {
		return refusal.Errorf(refusal.DiskFull, "%s", e.space.shortage)
	}
	return nil
}

// SetMinFree replaces [Config.MinFree], from the next write on.
func (e *Engine) SetMinFree(bytes int64) {
	e.space.mu.Lock()
	defer e.space.mu.Unlock()
	e.cfg.MinFree, e.space.measured = bytes, time.Time{}
}

func (e *Engine) shortage() string {
	for _, dir := range []string{e.cfg.Data, e.cfg.Ledger} {
		// A file system that cannot say how full it is gets no guard.
		if usage, err := e.cfg.Host.FS.GetDiskUsage(dir); err == nil && usage.AvailBytes < uint64(e.cfg.MinFree) {
			return fmt.Sprintf("the disk of %s has %s free, under storage.min_free (%s); free some space or let the queues drain",
				dir, humanize.IBytes(usage.AvailBytes), humanize.IBytes(uint64(e.cfg.MinFree)))
		}
	}
	return ""
}

// DiskBytes adds up the store's files, without opening it.
func (s *Store) DiskBytes() int64 { return s.engine.cfg.Host.Size(s.dir) }

// AddSizes adds to the sizes of kinds, by name, about what each takes in this
// store's tables. What is only in its log so far is not counted.
func (s *Store) AddSizes(sizes map[string]int64) error {
	if err := s.begin(); err != nil {
		return err
	}
	defer s.end()
	for _, k := range slices.Concat(CommonKinds, s.schema.Kinds) {
		for _, table := range k.Tables {
			// The range includes its end, which no key of the table reaches.
			bytes, err := s.db.EstimateDiskUsage(Key(table), Key(table, math.MaxUint64))
			if err != nil {
				return s.quarantine(err)
			}
			sizes[k.Name] += int64(bytes)
		}
	}
	return nil
}
