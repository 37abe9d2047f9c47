package sim

import (
	"io/fs"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	"github.com/cockroachdb/pebble/v2/vfs"
)

// Plenty is free space that no test can use up.
const Plenty = 1 << 40

// blockBytes is the unit in which files take up space.
const blockBytes = 4 << 10

// space is the sizes of a machine's disks. It has none until a test sets one.
type space struct {
	mu       sync.Mutex
	capacity map[string]int64 // by mount point
	setAside map[string]int64 // by file, which a file system in memory does not keep
}

// SetFree has another program take or give back space, so that this much is free
// on the disk that is mounted at dir. The first call for a dir mounts that disk.
func (r *Relay) SetFree(dir string, bytes int64) {
	sp, on := &r.space, r.disk
	sp.mu.Lock()
	defer sp.mu.Unlock()
	if sp.capacity == nil {
		sp.capacity, sp.setAside = map[string]int64{}, map[string]int64{}
	}
	sp.capacity[dir] = 0
	sp.capacity[dir] = sp.used(on, dir, dir) + bytes
}

// Free returns the free space on the disk that is mounted at dir.
func (r *Relay) Free(dir string) int64 {
	r.space.mu.Lock()
	defer r.space.mu.Unlock()
	return r.space.free(r.disk, dir)
}

func (sp *space) mountOf(path string) (mount string) {
	for dir := range sp.capacity {
		if strings.HasPrefix(path+"/", dir+"/") && len(dir) > len(mount) {
			mount = dir
		}
	}
	return mount
}

func (sp *space) free(on *vfs.MemFS, mount string) int64 {
	if mount == "" || sp.capacity[mount] >= Plenty {
		return Plenty
	}
	return max(0, sp.capacity[mount]-sp.used(on, mount, mount))
}

func (sp *space) used(on *vfs.MemFS, mount, path string) (bytes int64) {
	info, err := on.Stat(path)
	switch {
	case err != nil || sp.mountOf(path) != mount:
		return 0
	case !info.IsDir():
		return inBlocks(max(1, info.Size(), sp.setAside[path]))
	}
	names, _ := on.List(path) // It may have just been removed.
	for _, name := range names {
		bytes += sp.used(on, mount, filepath.Join(path, name))
	}
	return bytes
}

func inBlocks(bytes int64) int64 { return (bytes + blockBytes - 1) / blockBytes * blockBytes }

// claim fails if a file cannot grow to a size. What a process that has crashed
// writes goes nowhere, and takes no space.
func (d *disk) claim(on *vfs.MemFS, path string, size int64) error {
	sp := &d.process.relay.space
	sp.mu.Lock()
	defer sp.mu.Unlock()
	mount := sp.mountOf(path)
	if mount == "" || d.process.Crashed() {
		return nil
	}
	if growth := inBlocks(size) - sp.used(on, mount, path); growth > 0 && growth > sp.free(on, mount) {
		return &fs.PathError{Op: "write", Path: path, Err: syscall.ENOSPC}
	}
	return nil
}

func (d *disk) GetDiskUsage(path string) (vfs.DiskUsage, error) {
	sp, on := &d.process.relay.space, d.current()
	sp.mu.Lock()
	defer sp.mu.Unlock()
	mount := sp.mountOf(path)
	if mount == "" {
		return on.GetDiskUsage(path)
	}
	_, err := on.Stat(path)
	return vfs.DiskUsage{AvailBytes: uint64(sp.free(on, mount)), TotalBytes: uint64(sp.capacity[mount])}, err
}

func (f *file) Preallocate(offset, length int64) error {
	return f.disk.write("write", f.path, func(on *vfs.MemFS) error {
		if err := f.disk.claim(on, f.path, offset+length); err != nil {
			return err
		}
		sp := &f.disk.process.relay.space
		sp.mu.Lock()
		defer sp.mu.Unlock()
		if sp.setAside != nil {
			sp.setAside[f.path] = offset + length
		}
		return nil
	})
}
