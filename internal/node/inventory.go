package node

import (
	"context"
	"path/filepath"
	"strings"

	"github.com/fedrelay/fedrelay/internal/bridge"
	"github.com/fedrelay/fedrelay/internal/kv"
	"github.com/fedrelay/fedrelay/internal/state"
	"github.com/fedrelay/fedrelay/relay/apiv1"
)

// GetInventory opens each store in turn, and reads none of its rows.
func (s *storage) GetInventory(ctx context.Context, _ *apiv1.GetInventoryRequest) (*apiv1.GetInventoryResponse, error) {
	stores, err := s.allStores()
	if err != nil {
		return nil, err
	}
	res, sizes := new(apiv1.GetInventoryResponse), map[string]int64{}
	for _, store := range stores {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		info := &apiv1.StoreInfo{Subject: store.Subject(), Engine: kv.Pebble.Name, Path: s.dir(store.Subject())}
		if err := store.AddSizes(sizes); err != nil {
			info.Error = err.Error()
		}
		info.Bytes = store.DiskBytes()
		res.Stores = append(res.Stores, info)
	}

	var everywhere []string
	for _, p := range places {
		path := s.dir(p.name)
		if strings.HasSuffix(p.name, "/") {
			path = filepath.Join(path, "*")
		}
		everywhere = append(everywhere, path)
		for _, k := range p.schema.Kinds {
			res.Kinds = append(res.Kinds, kindToAPI(k.Kind, kv.Pebble, sizes[k.Name], path))
		}
	}
	for _, k := range kv.CommonKinds {
		res.Kinds = append(res.Kinds, kindToAPI(k.Kind, kv.Pebble, sizes[k.Name], everywhere...))
	}
	for _, k := range fileKinds(s.config) {
		var bytes int64
		for _, path := range k.paths {
			bytes += s.host.Size(path)
		}
		res.Kinds = append(res.Kinds, kindToAPI(k.Kind, files, bytes, k.paths...))
	}
	if s.config.Postgres.URL != "" {
		for _, k := range bridge.Kinds {
			res.Kinds = append(res.Kinds, kindToAPI(k.Kind, bridge.Engine, 0, k.Tables...))
		}
	}
	return res, nil
}

func kindToAPI(k state.Kind, engine state.Engine, bytes int64, places ...string) *apiv1.StateKind {
	kind := &apiv1.StateKind{
		Name: k.Name, Owner: k.Owner, Authority: string(k.Authority), Consistency: string(k.Consistency), Encryption: string(k.Encryption),
		Retention: k.Retention, BackedUp: k.BackedUp, Format: uint32(k.Format), Engine: engine.Name, Places: places, Bytes: bytes,
	}
	for _, need := range k.Needs {
		kind.Needs = append(kind.Needs, string(need))
	}
	return kind
}
