package node

import (
	"context"

	"github.com/fedrelay/fedrelay/config"
	"github.com/fedrelay/fedrelay/internal/refusal"
	"github.com/fedrelay/fedrelay/relay/apiv1"
)

// Reload reads peers/ and collections/ again, with the defaults for them. If
// any file is broken, the old configuration stays in force.
func (n *Node) Reload() error {
	release, err := n.holdConfig()
	if err != nil {
		return err
	}
	defer release()
	cfg, err := config.Load(n.host, n.config.Dir)
	if err != nil {
		return refusal.Errorf(refusal.Invalid, "%v", err)
	}
	if cfg.Domain != n.config.Domain {
		return refusal.Errorf(refusal.Invalid, "relay.toml now names the domain %s, and this relay runs as %s; change it back", cfg.Domain, n.config.Domain)
	}
	n.omitRemoved(cfg)
	if err := n.putInForce(cfg); err != nil {
		return err
	}
	n.log.Info("configuration reloaded", "peers", len(cfg.Peers), "collections", len(cfg.Collections))
	return nil
}

// holdConfig keeps every other change of the configuration away until release.
func (n *Node) holdConfig() (release func(), err error) {
	n.reloading <- struct{}{}
	if n.closing {
		<-n.reloading
		return nil, refusal.Errorf(refusal.Unavailable, "the relay is shutting down")
	}
	return func() { <-n.reloading }, nil
}

func (n *Node) putInForce(cfg *config.Relay) error {
	if err := n.configureRecords(cfg); err != nil {
		return err
	}
	if err := n.network.Configure(cfg.Peers); err != nil {
		return err
	}
	n.inForce = cfg
	return nil
}

func (a admin) Reload(context.Context, *apiv1.ReloadRequest) (*apiv1.ReloadResponse, error) {
	if err := a.Node.Reload(); err != nil {
		return nil, err
	}
	return &apiv1.ReloadResponse{}, nil
}
