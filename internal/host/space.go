package host

import (
	"errors"
	"io"
	"io/fs"
	"syscall"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// blockBytes is the unit in which stat counts a file's space.
const blockBytes = 512

// NoSpace reports whether err says that a disk, or a quota on it, is full.
func NoSpace(err error) bool {
	return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT)
}

// Occupy makes a file take up so many bytes of its disk. Where the file system
// can set space aside, the file stays empty, and costs nothing to make or copy.
func (h Host) Occupy(path string, bytes int64) error {
	f, err := h.FS.OpenReadWrite(path, vfs.WriteCategoryUnspecified)
	if err != nil {
		return err
	}
	if occupied, _ := occupies(f, bytes); occupied {
		return f.Close()
	}
	// Some systems refuse this, and some report success and do nothing.
	err = f.Preallocate(0, bytes)
	if occupied, known := occupies(f, bytes); known && !occupied && !NoSpace(err) {
		_, err = io.CopyN(f, h.Rand, bytes) // Zeros might be compressed away.
	}
	return errors.Join(err, f.Close())
}

func occupies(f vfs.File, bytes int64) (occupied, known bool) {
	var stat syscall.Stat_t
	if f.Fd() == vfs.InvalidFd || syscall.Fstat(int(f.Fd()), &stat) != nil {
		return false, false
	}
	return stat.Blocks*blockBytes >= bytes, true
}

// sizeOf is a file's length or, if it is empty, the space that it occupies.
func sizeOf(info fs.FileInfo) int64 {
	if stat, ok := info.Sys().(*syscall.Stat_t); ok && info.Size() == 0 {
		return stat.Blocks * blockBytes
	}
	return info.Size()
}
