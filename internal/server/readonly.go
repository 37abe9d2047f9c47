package server

import (
	"context"
	"slices"
	"strings"

	"connectrpc.com/connect/v2"

	"github.com/fedrelay/fedrelay/internal/refusal"
	"github.com/fedrelay/fedrelay/relay/apiv1/apiv1connect"
)

// readOnlyCalls are all that a read-only relay answers.
var readOnlyCalls = []string{apiv1connect.AdminServiceStatusProcedure, apiv1connect.AdminServiceBackupProcedure}

// ErrReadOnly is its answer to anything else.
var ErrReadOnly error = refusal.Errorf(refusal.ReadOnly, "the relay runs with --read-only, which allows only status, export and backup; restart it without")

func (s *Server) limitToReading(next connect.ServerFunc) connect.ServerFunc {
	if !s.cfg.ReadOnly {
		return next
	}
	return func(ctx context.Context, spec connect.Spec, stream connect.ServerStream) error {
		if !slices.Contains(readOnlyCalls, spec.Procedure) && !strings.HasPrefix(spec.Procedure, "/grpc.reflection.") {
			return ErrReadOnly
		}
		return next(ctx, spec, stream)
	}
}
