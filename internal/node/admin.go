package node

import (
	"github.com/fedrelay/fedrelay/relay/apiv1/apiv1connect"
)

// admin implements AdminService.
type admin struct {
	*Node
	pending
}

// pending answers the calls that have no method yet.
type pending struct {
	apiv1connect.UnimplementedAdminServiceHandler
}
