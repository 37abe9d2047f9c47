package node

import (
	"context"
	"crypto/ed25519"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/fedrelay/fedrelay/config"
	"github.com/fedrelay/fedrelay/relay/apiv1"
)

func (a admin) Status(context.Context, *apiv1.StatusRequest) (*apiv1.StatusResponse, error) {
	key, _ := a.identity.Public().(ed25519.PublicKey)
	status := &apiv1.StatusResponse{Domain: a.config.Domain, Key: config.FormatKey(key), Collections: a.records.Status()}
	for _, p := range a.network.Peers() {
		status.Peers = append(status.Peers, p.Status())
	}
	for _, in := range a.incidents.List() {
		status.Incidents = append(status.Incidents, &apiv1.Incident{
			Kind: string(in.Kind), Subject: in.Subject, Detail: in.Detail,
			FirstSeen: timestamppb.New(in.FirstSeen), LastSeen: timestamppb.New(in.LastSeen),
		})
	}
	return status, nil
}
