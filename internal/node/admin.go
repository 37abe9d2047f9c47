package node

// admin implements AdminService.
type admin struct{ *Node }
