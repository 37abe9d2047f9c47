package cli_test

import (
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/fedrelay/fedrelay/internal/sim"
	"github.com/fedrelay/fedrelay/relay"
)

func TestRemoteRelayIsVerifiedByItsCA(t *testing.T) {
	a, _ := pair(t)
	a.tune(t, "[api_tls]\ncert = \"api.crt\"\nkey = \"api.key\"\n")
	write := func(name, text string) string {
		path := filepath.Join(a.dir, name)
		must(t, os.WriteFile(path, []byte(text), 0o600))
		return path
	}
	authority := sim.NewAuthority(t)
	chain, key := authority.Issue(time.Hour, "localhost")
	write("api.crt", chain)
	write("api.key", key)
	ca, otherCA := write("ca.crt", authority.Root), write("other.crt", sim.NewAuthority(t).Root)
	r, err := relay.Open(a.dir, relay.WithLogger(slog.New(slog.DiscardHandler)))
	must(t, err)
	defer func() { must(t, r.Close()) }()

	_, port, _ := net.SplitHostPort(a.api)
	status := func(host string, flags ...string) error {
		return a.try(t, nil, io.Discard, append(flags,
			"status", "--api", "https://"+net.JoinHostPort(host, port), "--token-file", filepath.Join(a.dir, "keys", "admin.token"))...)
	}
	must(t, status("localhost", "--ca-file", ca))
	for _, c := range []struct {
		err  error
		want string
	}{
		{status("localhost"), "with --ca-file"},
		{status("localhost", "--ca-file", otherCA), "with --ca-file"},
		{status("127.0.0.1", "--ca-file", ca), "cannot validate certificate for 127.0.0.1"},
	} {
		if c.err == nil || !strings.Contains(c.err.Error(), c.want) {
			t.Errorf("got %v, want %q", c.err, c.want)
		}
	}
}
