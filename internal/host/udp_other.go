//go:build !linux

package host

import "net"

func listenUDP(address string) (net.PacketConn, error) { return net.ListenPacket("udp", address) }
