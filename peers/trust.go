package peers

import (
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"math/big"
	"slices"
	"time"

	"github.com/fedrelay/fedrelay/config"
	"github.com/fedrelay/fedrelay/internal/host"
)

const alpn = "fedrelay/1"

// trust is this relay's side of mutual TLS. A certificate only carries a key:
// the handshake proves possession of it, and a peer file says whose it is. Its
// dates and signature mean nothing, and its name serves only in error messages.
type trust struct {
	certificate tls.Certificate
	key         ed25519.PublicKey
}

func newTrust(h host.Host, domain string, identity ed25519.PrivateKey) (*trust, error) {
	key, _ := identity.Public().(ed25519.PublicKey)
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1),
		DNSNames:     []string{domain},
		NotBefore:    time.Unix(0, 0),
		NotAfter:     time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC), // RFC 5280's "no expiry"
	}
	der, err := x509.CreateCertificate(h.Rand, template, template, key, identity)
	if err != nil {
		return nil, fmt.Errorf("make this relay's certificate: %w", err)
	}
	return &trust{tls.Certificate{Certificate: [][]byte{der}, PrivateKey: identity}, key}, nil
}

// credential is what the other side of a handshake showed.
type credential struct {
	key     ed25519.PublicKey // nil for any other kind of key
	claimed string
}

func credentialOf(state tls.ConnectionState) (c credential) {
	if len(state.PeerCertificates) > 0 {
		leaf := state.PeerCertificates[0]
		c.key, _ = leaf.PublicKey.(ed25519.PublicKey)
		if len(leaf.DNSNames) > 0 {
			c.claimed = leaf.DNSNames[0]
		}
	}
	return c
}

func (t *trust) config(verify func(credential) error) *tls.Config {
	return &tls.Config{
		MinVersion:             tls.VersionTLS13,
		NextProtos:             []string{alpn},
		Certificates:           []tls.Certificate{t.certificate},
		SessionTicketsDisabled: true,
		VerifyConnection:       func(state tls.ConnectionState) error { return verify(credentialOf(state)) },
	}
}

func (t *trust) forListener(verify func(credential) error) *tls.Config {
	c := t.config(verify)
	c.ClientAuth = tls.RequireAnyClientCert
	return c
}

func (t *trust) forDialling(peer *config.Peer) *tls.Config {
	c := t.config(func(shown credential) error {
		if !pins(peer, shown.key) {
			return &keyError{peer.Domain, shown.key}
		}
		return nil
	})
	c.ServerName = peer.Domain
	c.InsecureSkipVerify = true // VerifyConnection checks the pin in place of a chain.
	return c
}

func pins(peer *config.Peer, key ed25519.PublicKey) bool {
	return slices.ContainsFunc(peer.Keys, func(pinned ed25519.PublicKey) bool { return pinned.Equal(key) })
}

// keyError is a key that a peer's file does not list.
type keyError struct {
	domain  string
	offered ed25519.PublicKey
}

func (e *keyError) Error() string {
	key := "a key that is not Ed25519"
	if e.offered != nil {
		key = "the key " + config.FormatKey(e.offered)
	}
	return fmt.Sprintf("a relay calling itself %s offered %s, which its peer file does not list; "+
		"if its operator confirms that key, get their new card and run: fedrelay peer add --replace FILE", e.domain, key)
}

var errStranger = errors.New("no peer has this key")

// refusedBy explains that the other side of a handshake rejected our key.
func (t *trust) refusedBy(who string) string {
	return fmt.Sprintf("%s refused this relay's key %s; send its operator the output of `fedrelay card`, "+
		"to add with: fedrelay peer add --replace FILE", who, config.FormatKey(t.key))
}
