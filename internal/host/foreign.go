package host

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"syscall"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// These are for files that someone else provides, perhaps on a read-only mount.

// Unwritable reports whether err says that a file may not be written or replaced.
// One that is a mount point itself is busy.
func Unwritable(err error) bool {
	return errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EROFS) || errors.Is(err, syscall.EBUSY)
}

// LockDir keeps other callers away from a directory, and writes nothing there.
// On a file system without such locks it keeps nobody away.
func (h Host) LockDir(path string) (io.Closer, error) {
	dir, err := h.FS.OpenDir(path)
	if err != nil {
		return nil, err
	}
	if fd := dir.Fd(); fd != vfs.InvalidFd && errors.Is(syscall.Flock(int(fd), syscall.LOCK_EX|syscall.LOCK_NB), syscall.EWOULDBLOCK) {
		return nil, errors.Join(fmt.Errorf("another command is at work in %s; wait for it to end", path), dir.Close())
	}
	return dir, nil
}

// Resolve follows the symbolic links in the path of a file that exists.
func (h Host) Resolve(path string) string {
	if info, err := h.FS.Stat(path); err == nil && info.Sys() != nil {
		if target, err := filepath.EvalSymlinks(path); err == nil {
			return target
		}
	}
	return path
}

// Settle makes a file and its name durable, where that means anything.
func (h Host) Settle(path string) error {
	for _, path := range []string{path, filepath.Dir(path)} {
		f, err := h.FS.Open(path)
		if err == nil {
			err = errors.Join(f.Sync(), f.Close())
		}
		if err != nil && !Unwritable(err) && !errors.Is(err, syscall.EINVAL) {
			return err
		}
	}
	return nil
}
