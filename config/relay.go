package config

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"path/filepath"
	"slices"
	"strings"

	"github.com/fedrelay/fedrelay/internal/tomlfile"
)

// loadRelay also returns the peer that each peer file starts from.
func loadRelay(files Files, dir string) (*Relay, Peer, error) {
	f, err := parseFile(files, filepath.Join(dir, "relay.toml"))
	if errors.Is(err, fs.ErrNotExist) {
		err = fmt.Errorf(`no relay in this directory (%w); make one with "fedrelay init", or name another with --dir`, err)
	}
	if err != nil {
		return nil, Peer{}, err
	}
	r, defaults := defaultRelay(dir), DefaultPeer()
	fields := r.fields()
	maps.Copy(fields, defaults.tuningFields("defaults."))
	if err := f.Decode(fields); err != nil {
		return nil, Peer{}, err
	}
	if err := errors.Join(r.check(f), r.checkPaths(f), defaults.checkTuning(f, "defaults.")); err != nil {
		return nil, Peer{}, err
	}
	switch {
	case !f.Has("advertise"):
		r.Advertise = r.defaultAdvertise()
	case slices.Contains(r.Advertise, nowhere):
		r.Advertise = nil
	}
	return r, defaults, nil
}

// nowhere is what a relay that only dials advertises.
const nowhere = "none"

func defaultRelay(dir string) *Relay {
	r := &Relay{Dir: dir, Listen: ":" + linkPort, API: "127.0.0.1:" + apiPort}
	r.Paths.Data = filepath.Join(dir, "data")
	r.Paths.Ledger = filepath.Join(dir, "ledger")
	r.Paths.IdentityKey = filepath.Join(dir, "keys", "identity.key")
	r.Paths.MasterKey = filepath.Join(dir, "keys", "master.key")
	r.Paths.Keyring = filepath.Join(dir, "keys", "keyring")
	r.Paths.AdminToken = filepath.Join(dir, "keys", "admin.token")
	r.Storage.MinFree = 256 * mib
	return r
}

func (r *Relay) fields() tomlfile.Fields {
	return tomlfile.Fields{
		"domain": text(&r.Domain, ParseDomain),
		"listen": text(&r.Listen, bindAddress(linkPort)),
		"api":    text(&r.API, bindAddress(apiPort)),
		"advertise": list(&r.Advertise, func(s string) (string, error) {
			if s == nowhere {
				return s, nil
			}
			return dialAddress(s)
		}),
		"api_plaintext":      flag(&r.APIPlaintext),
		"api_tls.cert":       text(&r.APITLS.Cert, r.resolve),
		"api_tls.key":        text(&r.APITLS.Key, r.resolve),
		"paths.data":         text(&r.Paths.Data, r.resolve),
		"paths.ledger":       text(&r.Paths.Ledger, r.resolve),
		"paths.identity_key": text(&r.Paths.IdentityKey, r.resolve),
		"paths.master_key":   text(&r.Paths.MasterKey, r.resolve),
		"paths.keyring":      text(&r.Paths.Keyring, r.resolve),
		"paths.admin_token":  text(&r.Paths.AdminToken, r.resolve),
		"storage.min_free":   size(&r.Storage.MinFree, 0, maxAmount),
	}
}

func (r *Relay) resolve(path string) (string, error) {
	switch {
	case path == "":
		return "", errors.New("is empty; name a path, or remove the key")
	case strings.HasPrefix(path, "~"):
		return "", errors.New("~ is not expanded; write the whole path")
	case filepath.IsAbs(path):
		return filepath.Clean(path), nil
	}
	return filepath.Join(r.Dir, path), nil
}

func (r *Relay) check(f *tomlfile.File) error {
	host, _, _ := net.SplitHostPort(r.API)
	loopback := strings.EqualFold(host, "localhost") || net.ParseIP(host).IsLoopback()
	tls := r.APITLS.Cert != ""
	switch {
	case r.Domain == "":
		return f.Errorf("domain", `is missing; add a line such as domain = "a.example"`)
	case len(r.Advertise) > 1 && slices.Contains(r.Advertise, nowhere):
		return f.Errorf("advertise", "has both %q and addresses; keep one or the other", nowhere)
	case tls != (r.APITLS.Key != ""):
		return f.Errorf("api_tls", "needs both cert and key")
	case tls && r.APIPlaintext:
		return f.Errorf("api_plaintext", "contradicts [api_tls]; remove one of them")
	case !loopback && !tls && !r.APIPlaintext:
		return f.Errorf("api", "%s is not loopback, so tokens and payloads would cross the network in clear; "+
			"set cert and key under [api_tls], or accept that with api_plaintext = true", r.API)
	}
	return nil
}

// checkPaths keeps the ledger apart from the data, as its job is to survive
// the data being put back.
func (r *Relay) checkPaths(f *tomlfile.File) error {
	data, dataErr := filepath.Abs(r.Paths.Data)
	ledger, ledgerErr := filepath.Abs(r.Paths.Ledger)
	if err := errors.Join(dataErr, ledgerErr); err != nil {
		return err
	}
	if within(ledger, data) || within(data, ledger) {
		return f.Errorf("paths.ledger", "overlaps paths.data, so restoring old data would bring back deleted records; "+
			"give each a directory of its own")
	}
	return nil
}

func within(path, dir string) bool {
	relative, err := filepath.Rel(dir, path)
	return err == nil && filepath.IsLocal(relative)
}

func (r *Relay) defaultAdvertise() []string {
	host, port, _ := net.SplitHostPort(r.Listen)
	switch {
	case port == "0":
		return nil // It changes at each start.
	case namesHost(host):
		return []string{r.Listen}
	}
	return []string{net.JoinHostPort(r.Domain, port)}
}
