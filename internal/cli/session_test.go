package cli_test

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/fedrelay/fedrelay/relay"
)

// renew writes a new certificate, with its key, that names no address of this machine.
func renew(t *testing.T, path string) {
	t.Helper()
	public, private, err := ed25519.GenerateKey(nil)
	must(t, err)
	template := &x509.Certificate{DNSNames: []string{"relay.a.example"}}
	cert, certErr := x509.CreateCertificate(rand.Reader, template, template, public, private)
	key, keyErr := x509.MarshalPKCS8PrivateKey(private)
	must(t, errors.Join(certErr, keyErr))
	text := append(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})...)
	must(t, os.WriteFile(path, text, 0o600))
}

func TestCommandsTrustOnlyTheConfiguredCertificate(t *testing.T) {
	a, _ := pair(t)
	a.tune(t, "[api_tls]\ncert = \"api.pem\"\nkey = \"api.pem\"\n")
	renew(t, filepath.Join(a.dir, "api.pem"))
	r, err := relay.Open(a.dir, relay.WithLogger(slog.New(slog.DiscardHandler)))
	must(t, err)
	defer func() { must(t, r.Close()) }()
	a.run(t, "", "status")

	renew(t, filepath.Join(a.dir, "api.pem"))
	if err := a.try(t, nil, io.Discard, "status"); err == nil || !strings.Contains(err.Error(), "certificate is not the one in") {
		t.Errorf("got %v", err)
	}
}
