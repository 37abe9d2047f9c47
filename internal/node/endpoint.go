package node

import (
	"bytes"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"path/filepath"
	"sync"

	"github.com/fedrelay/fedrelay/config"
	"github.com/fedrelay/fedrelay/internal/certs"
	"github.com/fedrelay/fedrelay/internal/host"
	"github.com/fedrelay/fedrelay/internal/server"
)

// endpoint is how a running relay's API is reached. The relay keeps it in a
// file, because relay.toml may by now be broken or wait for a restart, and the
// certificate be half renewed: just when an operator needs the status most.
type endpoint struct {
	// Dir tells a copy of the directory that the file is not about it.
	Dir         string `json:"dir"`
	Address     string `json:"address"`
	TokenFile   string `json:"token_file"`
	Certificate []byte `json:"certificate,omitempty"`
}

func endpointPath(cfg *config.Relay) string { return filepath.Join(cfg.Paths.Data, "api.json") }

// canonical spells a path the same from any working directory.
func canonical(path string) string {
	path, _ = filepath.Abs(path)
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	return path
}

// listenAPI opens the API's port. Failing to write the endpoint does not stop
// it, as commands then go by relay.toml.
func (n *Node) listenAPI() (listener net.Listener, err error) {
	var (
		mu        sync.Mutex
		published *tls.Certificate
		present   func() *tls.Certificate
	)
	publish := func(certificate []byte) {
		token, _ := filepath.Abs(n.config.Paths.AdminToken)
		text, _ := json.Marshal(endpoint{canonical(n.config.Dir), n.apiAddr.String(), token, certificate}) // It has only texts.
		if err := n.host.WriteFile(endpointPath(n.config), text, 0o644); err != nil {
			n.log.Warn("the API's address is not written down", "error", err)
		}
	}
	if n.apiCertificate != nil {
		// A renewal is written down before it is presented.
		present = func() *tls.Certificate {
			mu.Lock()
			defer mu.Unlock()
			if current := n.apiCertificate.Current(); current != published {
				published = current
				publish(current.Leaf.Raw)
			}
			return published
		}
	}
	if listener, err = server.Listen(n.host, n.config.API, present); err != nil {
		return nil, err
	}
	if n.apiAddr = listener.Addr(); present == nil {
		publish(nil)
	} else {
		present()
	}
	n.closers = append(n.closers, func() error {
		_ = n.host.FS.Remove(endpointPath(n.config)) // One that is left, as by a crash, points at nothing.
		return nil
	})
	return listener, nil
}

func readEndpoint(h host.Host, cfg *config.Relay) (e endpoint, ok bool) {
	text, err := h.ReadFile(endpointPath(cfg))
	ok = err == nil && json.Unmarshal(text, &e) == nil && e.Dir == canonical(cfg.Dir)
	return e, ok
}

// API is the way to a relay from its own machine.
type API struct {
	Address, TokenFile string
	// TLS is nil for an API without it.
	TLS *tls.Config
}

// FindAPI returns the way to the relay in dir, whether or not it runs.
func FindAPI(h host.Host, dir string) (API, error) {
	cfg, err := config.LoadSettings(h, dir)
	if cfg == nil {
		return API{}, err
	}
	e, running := readEndpoint(h, cfg)
	secure := e.Certificate != nil
	if !running {
		if err != nil {
			return API{}, err
		}
		e, secure = endpoint{Address: cfg.API, TokenFile: cfg.Paths.AdminToken}, cfg.APITLS.Cert != ""
	}
	name, port, _ := net.SplitHostPort(e.Address)
	if name == "" || net.ParseIP(name).IsUnspecified() {
		name = "localhost"
	}
	api := API{Address: net.JoinHostPort(name, port), TokenFile: e.TokenFile}
	if secure {
		api.TLS = &tls.Config{
			InsecureSkipVerify: true, //nolint:gosec // VerifyConnection does the verifying.
			VerifyConnection:   func(state tls.ConnectionState) error { return requireOwn(h, cfg, state.PeerCertificates[0].Raw) },
		}
	}
	return api, nil
}

// requireOwn trusts exactly the relay's own certificate, which need not name
// the address by which it is reached from its own machine.
func requireOwn(h host.Host, cfg *config.Relay, shown []byte) error {
	if e, ok := readEndpoint(h, cfg); ok && bytes.Equal(shown, e.Certificate) {
		return nil
	}
	text, err := h.ReadFile(cfg.APITLS.Cert)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("read the API's certificate: %w", err)
	}
	if chain, err := certs.Parse(cfg.APITLS.Cert, text); err != nil || !bytes.Equal(shown, chain[0].Raw) {
		return fmt.Errorf("its certificate is not the one in %s; if it is another relay, give each its own api in relay.toml", cfg.APITLS.Cert)
	}
	return nil
}
