// Package certs reads certificates that are renewed while a relay runs: its own,
// and those of the authorities that it trusts.
//
// The files are read at every use, which costs less than the handshake that
// needs them, and parsed only when they differ. So a renewal needs no signal
// and no timer, whether it rewrites a file, renames one or swaps a link.
package certs

import (
	"bytes"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/fedrelay/fedrelay/internal/host"
)

// renewable is what some files held when they last made sense.
type renewable[T any] struct {
	host  host.Host
	paths []string
	parse func(texts [][]byte) (T, error)

	mu     sync.Mutex
	texts  [][]byte
	value  T
	broken error // what is wrong with texts
}

// current returns the last good value, and why the files give no newer one.
func (r *renewable[T]) current() (T, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	texts, errs := make([][]byte, len(r.paths)), make([]error, len(r.paths))
	for i, path := range r.paths {
		texts[i], errs[i] = r.host.ReadFile(path)
	}
	if err := errors.Join(errs...); err != nil {
		return r.value, err
	}
	if !slices.EqualFunc(texts, r.texts, bytes.Equal) {
		value, err := r.parse(texts)
		if r.texts, r.broken = texts, err; err == nil {
			r.value = value
		}
	}
	return r.value, r.broken
}

// Parse returns the certificates in a PEM file, and at least one. Unlike
// crypto/tls it refuses a file that ends in the middle of a block, which would
// pass for a shorter chain.
func Parse(path string, text []byte) (chain []*x509.Certificate, _ error) {
	unread := bytes.Count(text, []byte("-----BEGIN"))
	block, rest := pem.Decode(text)
	for ; block != nil; block, rest = pem.Decode(rest) {
		if unread--; block.Type != "CERTIFICATE" {
			continue
		}
		certificate, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		chain = append(chain, certificate)
	}
	switch {
	case unread > 0 || bytes.HasPrefix(bytes.TrimSpace(rest), []byte("-")):
		return nil, fmt.Errorf("%s is cut short, or is not plain PEM", path)
	case len(chain) == 0:
		return nil, fmt.Errorf("%s holds no certificate in PEM", path)
	}
	return chain, nil
}
