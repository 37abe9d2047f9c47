package config

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"github.com/fedrelay/fedrelay/internal/tomlfile"
)

// Files is the file system that holds a relay's directory.
type Files interface {
	// ReadFile returns the contents of a file, or an error if it is too large
	// to be a configuration file.
	ReadFile(path string) ([]byte, error)
	// List returns the names in a directory.
	List(dir string) ([]string, error)
}

// Load reads the whole configuration in dir. The error names every peer and
// collection file that is at fault.
func Load(files Files, dir string) (*Relay, error) {
	r, defaults, err := loadRelay(files, dir)
	if err != nil {
		return nil, err
	}
	r.Peers, r.Collections = map[string]Peer{}, map[string]Collection{}
	peers := peerLoader{relay: r, defaults: defaults, keyOwners: map[string]string{}}
	err = errors.Join(
		eachFile(files, filepath.Join(dir, "peers"), peers.add),
		eachFile(files, filepath.Join(dir, "collections"), r.addCollection),
	)
	if err != nil {
		return nil, err
	}
	return r, nil
}

// LoadSettings reads relay.toml alone, and leaves Peers and Collections nil.
// That is enough to find a relay's API, even while a peer's file is broken.
func LoadSettings(files Files, dir string) (*Relay, error) {
	r, _, err := loadRelay(files, dir)
	return r, err
}

// eachFile visits NAME.toml for each NAME. What editors and volume mounts leave
// beside those is hidden, or ends in something else.
func eachFile(files Files, dir string, visit func(name string, f *tomlfile.File) error) error {
	entries, err := files.List(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return fmt.Errorf("list %s: %w", dir, err)
	}
	slices.Sort(entries)
	var errs []error
	for _, entry := range entries {
		name, ok := strings.CutSuffix(entry, ".toml")
		if !ok || strings.HasPrefix(entry, ".") {
			continue
		}
		f, err := parseFile(files, filepath.Join(dir, entry))
		if err == nil {
			err = visit(name, f)
		}
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

func parseFile(files Files, path string) (*tomlfile.File, error) {
	text, err := files.ReadFile(path)
	if err != nil {
		return nil, err
	}
	return tomlfile.Parse(path, text)
}
