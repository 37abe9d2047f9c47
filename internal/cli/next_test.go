package cli_test

import (
	"context"
	"log"
	"log/slog"
	"os"
	"os/signal"

	"github.com/fedrelay/fedrelay/internal/host"
	"github.com/fedrelay/fedrelay/internal/kv"
	"github.com/fedrelay/fedrelay/internal/kv/peerstore"
	"github.com/fedrelay/fedrelay/internal/migrate"
	"github.com/fedrelay/fedrelay/internal/node"
)

// serveNextRelease serves a directory, until SIGINT, as a release that has a migration.
func serveNextRelease() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	n, err := node.Open(host.System(), os.Args[1], node.Options{Log: slog.Default(), Migrations: kv.Migrations{{
		Of:        peerstore.Schema,
		Migration: migrate.Migration[*kv.Tx]{Needs: migrate.Needs{Schema: 2, Release: "2.0"}, Name: "example", Reversible: true, Online: true},
	}}})
	if err == nil {
		<-ctx.Done()
		err = n.Close()
	}
	if stop(); err != nil {
		log.Fatal(err)
	}
}
