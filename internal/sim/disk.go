package sim

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// Secret is for tests to put in payloads, keys, ids and mailbox names. A test
// fails if it is written to any disk, or logged.
const Secret = "hushhush"

// Write is an operation that changes a disk.
type Write struct {
	// Op is create, link, lock, mkdir, remove, rename, sync or write.
	Op, Path string
}

// disk is a process's view of its machine's file system.
type disk struct {
	vfs.FS  // for what depends on no contents, such as joining paths
	process *Process
}

// write does one operation, unless the test makes it fail.
func (d *disk) write(op, path string, do func(*vfs.MemFS) error) error {
	p := d.process
	if strings.Contains(path, Secret) {
		p.relay.world.T.Errorf("P7: %s has a file named %s", p.relay.Domain, path)
	}
	if p.onWrite != nil && !p.Crashed() {
		if err := p.onWrite(p, Write{op, path}); err != nil {
			return &fs.PathError{Op: op, Path: path, Err: err}
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return do(p.disk)
}

func (d *disk) current() *vfs.MemFS {
	d.process.mu.Lock()
	defer d.process.mu.Unlock()
	return d.process.disk
}

func (d *disk) create(op, path string, open func(*vfs.MemFS) (vfs.File, error)) (vfs.File, error) {
	f := &file{disk: d, path: path}
	err := d.write(op, path, func(on *vfs.MemFS) (err error) {
		if err := d.claim(on, path, 1); err != nil && op == "create" {
			return err
		}
		f.on = on
		f.File, err = open(on)
		return err
	})
	if err != nil {
		return nil, err
	}
	return f, nil
}

func (d *disk) Create(path string, c vfs.DiskWriteCategory) (vfs.File, error) {
	return d.create("create", path, func(on *vfs.MemFS) (vfs.File, error) { return on.Create(path, c) })
}

func (d *disk) OpenReadWrite(path string, c vfs.DiskWriteCategory, _ ...vfs.OpenOption) (vfs.File, error) {
	return d.create("create", path, func(on *vfs.MemFS) (vfs.File, error) { return on.OpenReadWrite(path, c) })
}

func (d *disk) ReuseForWrite(from, to string, c vfs.DiskWriteCategory) (vfs.File, error) {
	return d.create("rename", to, func(on *vfs.MemFS) (vfs.File, error) { return on.ReuseForWrite(from, to, c) })
}

func (d *disk) OpenDir(path string) (vfs.File, error) {
	on := d.current()
	dir, err := on.OpenDir(path)
	if err != nil {
		return nil, err
	}
	return &file{File: dir, disk: d, on: on, path: path}, nil
}

func (d *disk) Link(from, to string) error {
	return d.write("link", to, func(on *vfs.MemFS) error { return on.Link(from, to) })
}

func (d *disk) Rename(from, to string) error {
	return d.write("rename", to, func(on *vfs.MemFS) error { return on.Rename(from, to) })
}

func (d *disk) Remove(path string) error {
	return d.write("remove", path, func(on *vfs.MemFS) error { return on.Remove(path) })
}

func (d *disk) RemoveAll(path string) error {
	return d.write("remove", path, func(on *vfs.MemFS) error { return on.RemoveAll(path) })
}

func (d *disk) MkdirAll(path string, mode os.FileMode) error {
	return d.write("mkdir", path, func(on *vfs.MemFS) error { return on.MkdirAll(path, mode) })
}

func (d *disk) Lock(path string) (io.Closer, error) {
	var l lock
	err := d.write("lock", path, func(on *vfs.MemFS) error {
		held, err := on.Lock(path)
		if err == nil {
			l = sync.OnceValue(held.Close)
			d.process.locks = append(d.process.locks, l)
		}
		return err
	})
	return l, err
}

// lock is released by its holder, or by its holder's death.
type lock func() error

func (l lock) Close() error { return l() }

func (d *disk) Open(path string, o ...vfs.OpenOption) (vfs.File, error) {
	return d.current().Open(path, o...)
}
func (d *disk) List(dir string) ([]string, error)      { return d.current().List(dir) }
func (d *disk) Stat(path string) (vfs.FileInfo, error) { return d.current().Stat(path) }

// file is a file that is open for writing, or a directory.
type file struct {
	vfs.File
	disk   *disk
	on     *vfs.MemFS
	path   string
	offset int64
	// failed is set by a sync that failed. As on Linux, a second try then
	// reports success, and makes nothing durable. Pebble syncs one directory from
	// several goroutines.
	failed atomic.Bool
}

func (f *file) Write(b []byte) (int, error) {
	n, err := f.put(b, f.offset, func() (int, error) { return f.File.Write(b) })
	f.offset += int64(n)
	return n, err
}

func (f *file) WriteAt(b []byte, offset int64) (int, error) {
	return f.put(b, offset, func() (int, error) { return f.File.WriteAt(b, offset) })
}

func (f *file) put(b []byte, offset int64, direct func() (int, error)) (n int, err error) {
	if r := f.disk.process.relay; bytes.Contains(b, []byte(Secret)) {
		r.world.T.Errorf("P7: %s wrote clear text to %s", r.Domain, f.path)
	}
	err = f.disk.write("write", f.path, func(on *vfs.MemFS) (err error) {
		if err := f.disk.claim(on, f.path, offset+int64(len(b))); err != nil {
			return err
		}
		if on == f.on {
			n, err = direct()
			return err
		}
		// The process was killed, and has since had a copy of the disk.
		moved, err := on.OpenReadWrite(f.path, vfs.WriteCategoryUnspecified)
		if err != nil {
			return err
		}
		n, err = moved.WriteAt(b, offset)
		return errors.Join(err, moved.Close())
	})
	return n, err
}

func (f *file) SyncData() error { return f.Sync() }

func (f *file) Sync() error {
	if delay := time.Duration(f.disk.process.syncDelay.Load()); delay > 0 && syncingCommit() {
		time.Sleep(delay)
	}
	err := f.disk.write("sync", f.path, func(on *vfs.MemFS) error {
		if f.failed.Load() || on != f.on {
			return nil
		}
		return f.File.Sync()
	})
	if err != nil {
		f.failed.Store(true)
	}
	return err
}

// syncingCommit reports whether the caller is the goroutine that syncs a Pebble
// log for a commit. Only that one can be made to wait. Pebble makes its other
// syncs with a mutex held, and a simulated clock stands still for as long as
// anyone waits for a mutex.
func syncingCommit() bool {
	var stack [16]uintptr
	frames := runtime.CallersFrames(stack[:runtime.Callers(2, stack[:])])
	for {
		frame, more := frames.Next()
		if found := strings.HasSuffix(frame.Function, "record.(*LogWriter).flushLoop"); found || !more {
			return found
		}
	}
}
