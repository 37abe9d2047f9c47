package kv

import (
	"strings"
	"sync/atomic"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"
)

// openPebble opens a database of the store's on a failStop file system.
func (s *Store) openPebble(dir string, options *pebble.Options) (*pebble.DB, error) {
	fs := failStop{options.FS, s, new(atomic.Bool)}
	options.FS = fs
	defer fs.opened.Store(true)
	return pebble.Open(dir, options)
}

// failStop is the file system as Pebble sees it. It ends the process at those
// failures that Pebble would answer with a panic: of its log, and of a
// directory's sync. In an API call net/http would recover from such a panic,
// and the relay would live on with Pebble's locks held for ever.
type failStop struct {
	vfs.FS
	store *Store
	// opened is set once Pebble has opened. Until then it returns the error of
	// a log that cannot be made, and the store is only unavailable.
	opened *atomic.Bool
}

func (fs failStop) Create(name string, category vfs.DiskWriteCategory) (vfs.File, error) {
	f, err := fs.FS.Create(name, category)
	return fs.created(name, f, err)
}

func (fs failStop) ReuseForWrite(old, name string, category vfs.DiskWriteCategory) (vfs.File, error) {
	f, err := fs.FS.ReuseForWrite(old, name, category)
	return fs.created(name, f, err)
}

func (fs failStop) created(name string, f vfs.File, err error) (vfs.File, error) {
	switch {
	case !strings.HasSuffix(name, ".log"):
		return f, err
	case err == nil:
		return failStopFile{f, fs.store}, nil
	case fs.opened.Load():
		fs.store.fatal(err)
	}
	return nil, err
}

func (fs failStop) OpenDir(name string) (vfs.File, error) {
	dir, err := fs.FS.OpenDir(name)
	if err != nil {
		return nil, err
	}
	return failStopFile{dir, fs.store}, nil
}

type failStopFile struct {
	vfs.File
	store *Store
}

func (f failStopFile) Write(b []byte) (int, error) {
	n, err := f.File.Write(b)
	return n, f.check(err)
}

func (f failStopFile) Sync() error     { return f.check(f.File.Sync()) }
func (f failStopFile) SyncData() error { return f.check(f.File.SyncData()) }
func (f failStopFile) Close() error    { return f.check(f.File.Close()) }

func (f failStopFile) check(err error) error {
	if err != nil {
		f.store.fatal(err)
	}
	return nil
}
