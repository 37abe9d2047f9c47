package kv

import (
	"fmt"
	"path/filepath"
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
func (s *Store) DiskBytes() int64 {
	fs := s.engine.cfg.Host.FS
	names, _ := fs.List(s.dir) // A store that was never created takes no space.
	var total int64
	for _, name := range names {
		if info, err := fs.Stat(filepath.Join(s.dir, name)); err == nil { // Compaction may have removed it.
			total += info.Size()
		}
	}
	return total
}
