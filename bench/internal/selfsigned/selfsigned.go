// Package selfsigned makes the certificate with which two baselines on loopback
// trust each other.
package selfsigned

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"net"
	"time"
)

// Identity is a certificate for 127.0.0.1 that is its own authority.
type Identity struct {
	Certificate tls.Certificate
	Pool        *x509.CertPool
	// PEM holds the certificate, and then its key.
	PEM []byte
}

// New returns an identity that lasts a day.
func New() (Identity, error) {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return Identity{}, err
	}
	template := &x509.Certificate{IPAddresses: []net.IP{{127, 0, 0, 1}}, NotAfter: time.Now().Add(24 * time.Hour)}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	if err != nil {
		return Identity{}, err
	}
	key, err := x509.MarshalPKCS8PrivateKey(private)
	if err != nil {
		return Identity{}, err
	}
	id := Identity{Pool: x509.NewCertPool(), PEM: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate})}
	id.Pool.AppendCertsFromPEM(id.PEM)
	id.PEM = append(id.PEM, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...)
	id.Certificate, err = tls.X509KeyPair(id.PEM, id.PEM)
	return id, err
}
