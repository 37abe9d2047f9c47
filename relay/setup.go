package relay

import (
	"github.com/fedrelay/fedrelay/config"
	"github.com/fedrelay/fedrelay/internal/host"
	"github.com/fedrelay/fedrelay/internal/node"
	"github.com/fedrelay/fedrelay/internal/setup"
)

// Settings describe a new relay. Only Domain is required.
type Settings struct {
	Domain string
	// Listen is the UDP address for peers, by default :7443. API is the TCP
	// address for applications, by default 127.0.0.1:7400.
	Listen, API string
	// Advertise is where peers are told to dial. The default is Listen if that
	// names a host, and else Domain with its port. "none" suits a relay that only dials.
	Advertise []string
	// APIPlaintext allows an API without TLS off loopback.
	APIPlaintext bool
}

// Init makes a new relay in dir, with new keys. It refuses to overwrite one.
//
// Keep a copy of keys/master.key somewhere safe. Backups never hold it, and
// nothing that the relay stores can be read without it.
func Init(dir string, s Settings) error {
	return node.Init(host.System(), dir, node.InitOptions(s))
}

// Card returns what a peer must know of the relay in dir. It holds no secret.
func Card(dir string) (config.Card, error) { return setup.Card(host.System(), dir) }

// AddPeer makes the owner of card a peer of the relay in dir. It fails if that
// domain is one already. An open relay sees the change at [Relay.Reload].
func AddPeer(dir string, card config.Card) error {
	_, err := setup.AddPeer(host.System(), dir, card, false)
	return err
}

// ReplacePeer is like AddPeer, but gives a known peer the card's addresses and
// keys, and keeps the rest of its file.
func ReplacePeer(dir string, card config.Card) error {
	_, err := setup.AddPeer(host.System(), dir, card, true)
	return err
}

// AddCollection adds a collection to the relay in dir. Limits that are zero
// get their defaults. An open relay sees the change at [Relay.Reload].
func AddCollection(dir string, c config.Collection) error {
	_, err := setup.AddCollection(host.System(), dir, c)
	return err
}
