package node

import (
	"log/slog"

	"github.com/fedrelay/fedrelay/config"
	"github.com/fedrelay/fedrelay/internal/host"
)

// Stopped is the stores of a relay that is not running. It answers those calls
// of AdminService that need nothing else.
type Stopped struct{ *storage }

// OpenStopped locks the relay in dir. If that runs, it fails with [ErrRunning].
func OpenStopped(h host.Host, dir string, log *slog.Logger) (*Stopped, error) {
	cfg, err := config.LoadSettings(h, dir)
	if err != nil {
		return nil, err
	}
	s, err := openStorage(h, cfg, log, nil)
	if err != nil {
		return nil, err
	}
	return &Stopped{s}, nil
}

// Close closes the stores, and lets the relay start.
func (s *Stopped) Close() error { return s.close() }
