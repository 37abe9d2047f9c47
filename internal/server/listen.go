package server

import (
	"crypto/tls"
	"fmt"
	"net"

	"golang.org/x/net/netutil"

	"github.com/fedrelay/fedrelay/internal/host"
)

// Listen opens the API's port. Unless certificate is nil it speaks TLS, and
// asks at each handshake what to present.
func Listen(h host.Host, address string, certificate func() *tls.Certificate) (net.Listener, error) {
	l, err := h.Listen(address)
	if err != nil {
		return nil, fmt.Errorf("open the API's port: %w; stop what uses it, or change api in relay.toml", err)
	}
	if l = netutil.LimitListener(l, maxConnections); certificate == nil {
		return l, nil
	}
	return tls.NewListener(l, &tls.Config{
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return certificate(), nil },
		NextProtos:     []string{"h2", "http/1.1"},
	}), nil
}
