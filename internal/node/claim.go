package node

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"

	"github.com/fedrelay/fedrelay/config"
	"github.com/fedrelay/fedrelay/internal/host"
)

// Files in the ledger's directory, which a restore does not replace.
const (
	lockFile = "LOCK"
	// restoredFile says that every collection is to recover. It is written
	// before the reason for that disappears, and removed when each has noted it.
	restoredFile = "RESTORED"
)

// claim checks that data/ and ledger/ belong together, and locks them against
// any other process.
func claim(h host.Host, cfg *config.Relay, restored bool) (io.Closer, error) {
	data, ledger := cfg.Paths.Data, cfg.Paths.Ledger
	has := map[string]bool{}
	for _, path := range []string{data, ledger, filepath.Join(data, "local"), filepath.Join(ledger, "marks")} {
		var err error
		if has[path], err = h.Exists(path); err != nil {
			return nil, err
		}
	}
	// The marks are made before any store. An empty directory in their place
	// is a mount point whose disk is not there.
	if (has[data] && !has[ledger]) || (has[filepath.Join(data, "local")] && !has[filepath.Join(ledger, "marks")]) {
		return nil, fmt.Errorf("%s is here, but the deletion ledger in %s is not; mount its disk or, if it is lost for good, run: fedrelay ledger rebuild",
			data, ledger)
	}
	lock, err := lockRelay(h, cfg)
	if err != nil {
		return nil, err
	}
	if restored || !has[data] {
		err = markRestored(h, cfg)
	}
	if err == nil && !has[data] {
		err = h.MkdirAll(data, 0o700)
	}
	if err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return lock, nil
}

// lockRelay takes the lock that a serving relay holds.
func lockRelay(h host.Host, cfg *config.Relay) (io.Closer, error) {
	if exists, err := h.Exists(cfg.Paths.Ledger); err != nil {
		return nil, err
	} else if !exists {
		if err := h.MkdirAll(cfg.Paths.Ledger, 0o700); err != nil {
			return nil, err
		}
	}
	path := filepath.Join(cfg.Paths.Ledger, lockFile)
	lock, err := h.FS.Lock(path)
	if _, unopened := errors.AsType[*fs.PathError](err); unopened {
		return nil, err
	} else if err != nil {
		return nil, fmt.Errorf("another fedrelay is already running on %s (it holds %s); stop it first, or name another directory with --dir", cfg.Dir, path)
	}
	return lock, nil
}

func markRestored(h host.Host, cfg *config.Relay) error {
	return h.WriteFile(filepath.Join(cfg.Paths.Ledger, restoredFile), nil, 0o600)
}
