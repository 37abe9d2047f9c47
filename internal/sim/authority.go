package sim

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"testing"
	"time"
)

// Authority issues certificates as a public one does: for ECDSA keys, through an
// intermediate, and with only the serverAuth usage.
type Authority struct {
	// Root is the root's certificate, in PEM.
	Root string

	t            *testing.T
	intermediate issued
}

type issued struct {
	certificate *x509.Certificate
	key         *ecdsa.PrivateKey
}

// NewAuthority makes one that is valid for ten years.
func NewAuthority(t *testing.T) *Authority {
	a := &Authority{t: t}
	template := func(name string) *x509.Certificate {
		return &x509.Certificate{Subject: pkix.Name{CommonName: name}, IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign}
	}
	const life = 10 * 365 * 24 * time.Hour
	root := a.sign(template("root"), life, issued{})
	a.Root, a.intermediate = root.pem(), a.sign(template("intermediate"), life, root)
	return a
}

// Issue returns the chain and the new key of a certificate for some names, in PEM.
func (a *Authority) Issue(life time.Duration, names ...string) (chain, key string) {
	leaf := a.sign(&x509.Certificate{DNSNames: names, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}}, life, a.intermediate)
	der, err := x509.MarshalPKCS8PrivateKey(leaf.key)
	a.must(err)
	return leaf.pem() + a.intermediate.pem(), string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}))
}

// sign makes a certificate that is its own issuer, if by is the zero value.
func (a *Authority) sign(template *x509.Certificate, life time.Duration, by issued) issued {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	a.must(err)
	if template.NotBefore, template.NotAfter = time.Now().Add(-time.Minute), time.Now().Add(life); by.key == nil {
		by = issued{template, key}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, by.certificate, key.Public(), by.key)
	a.must(err)
	certificate, err := x509.ParseCertificate(der)
	a.must(err)
	return issued{certificate, key}
}

func (i issued) pem() string {
	return string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: i.certificate.Raw}))
}

func (a *Authority) must(err error) {
	if err != nil {
		a.t.Fatal(err)
	}
}
