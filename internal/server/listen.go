package server

import (
	"crypto/tls"
	"fmt"
	"net"

	"golang.org/x/net/netutil"

	"github.com/fedrelay/fedrelay/config"
	"github.com/fedrelay/fedrelay/internal/host"
)

// Listen opens the API's port, with TLS if cfg has a certificate.
func Listen(h host.Host, cfg *config.Relay) (net.Listener, error) {
	secure, err := loadTLS(h, cfg)
	if err != nil {
		return nil, fmt.Errorf("load the cert and key under [api_tls] in relay.toml: %w", err)
	}
	l, err := h.Listen(cfg.API)
	if err != nil {
		return nil, fmt.Errorf("open the API's port: %w; stop what uses it, or change api in relay.toml", err)
	}
	l = netutil.LimitListener(l, maxConnections)
	if secure != nil {
		l = tls.NewListener(l, secure)
	}
	return l, nil
}

// loadTLS returns nil for an API without TLS.
func loadTLS(h host.Host, cfg *config.Relay) (*tls.Config, error) {
	if cfg.APITLS.Cert == "" {
		return nil, nil
	}
	cert, err := h.ReadFile(cfg.APITLS.Cert)
	if err != nil {
		return nil, err
	}
	key, err := h.ReadFile(cfg.APITLS.Key)
	if err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(cert, key)
	if err != nil {
		return nil, err
	}
	return &tls.Config{Certificates: []tls.Certificate{pair}, NextProtos: []string{"h2", "http/1.1"}}, nil
}
