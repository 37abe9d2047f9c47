package node

import (
	"context"
	"crypto/ed25519"

	"github.com/fedrelay/fedrelay/config"
	"github.com/fedrelay/fedrelay/internal/diagnosis"
	"github.com/fedrelay/fedrelay/peers"
	"github.com/fedrelay/fedrelay/relay/apiv1"
)

func (a admin) Status(context.Context, *apiv1.StatusRequest) (*apiv1.StatusResponse, error) {
	status := a.diagnose(a.network.Peers())
	key, _ := a.identity.Public().(ed25519.PublicKey)
	status.Key = config.FormatKey(key)
	return status, nil
}

// diagnose describes some peers and the rest of the relay, and what is wrong.
func (n *Node) diagnose(of []*peers.Peer) *apiv1.StatusResponse {
	status := &apiv1.StatusResponse{Domain: n.config.Domain, Collections: n.records.Status()}
	settings := make(map[string]*config.Peer, len(of))
	for _, p := range of {
		status.Peers, settings[p.Domain()] = append(status.Peers, p.Status()), p.Config()
	}
	_ = n.engine.CheckSpace() // It sets or clears its incident, which would otherwise wait for a write.
	for _, in := range n.incidents.List() {
		status.Incidents = append(status.Incidents, incidentToAPI(in))
	}
	diagnosis.Fill(status, settings, n.host.Now())
	return status
}
