// Package lab runs real processes on loopback, for benchmarks and crash tests:
// relays that can be killed and started again, and links that delay and lose
// packets. All that a Lab starts ends with its Close.
package lab

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
)

// Lab is a temporary directory, and the processes and sockets that use it. One
// goroutine sets it up and closes it.
type Lab struct {
	// Dir is removed by Close.
	Dir string

	ports   map[uint16]bool
	closers []func() error
}

// New makes a lab under parent, or under the system's temporary directory if
// that is empty.
func New(parent string) (*Lab, error) {
	dir, err := os.MkdirTemp(parent, "fedrelay-lab-")
	if err != nil {
		return nil, err
	}
	l := &Lab{Dir: dir, ports: map[uint16]bool{}}
	l.OnClose(func() error { return os.RemoveAll(dir) })
	return l, nil
}

// OnClose has Close call f, before it ends anything that was started earlier.
func (l *Lab) OnClose(f func() error) { l.closers = append(l.closers, f) }

// Close kills the processes, closes the sockets and removes the directory.
func (l *Lab) Close() (err error) {
	for _, closer := range slices.Backward(l.closers) {
		err = errors.Join(err, closer())
	}
	l.closers = nil
	return err
}

func loopback(port uint16) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), port)
}

// Address returns a loopback address that is free for both TCP and UDP. It lies
// below the ports that the kernel hands out, so no connection takes it while
// its process is down.
func (l *Lab) Address() (netip.AddrPort, error) {
	const first, count, attempts = 10_000, 22_000, 100
	var err error
	for range attempts {
		address := loopback(first + rand.N[uint16](count))
		if err = checkFree(address); err == nil && !l.ports[address.Port()] {
			l.ports[address.Port()] = true
			return address, nil
		}
	}
	return netip.AddrPort{}, fmt.Errorf("find a free port: %w", err)
}

func checkFree(address netip.AddrPort) error {
	tcp, err := net.Listen("tcp", address.String())
	if err != nil {
		return err
	}
	defer tcp.Close()
	udp, err := net.ListenPacket("udp", address.String())
	if err != nil {
		return err
	}
	return udp.Close()
}

// Socket returns a UDP socket on loopback. If nobody reads it, it stands for a
// host that is down: packets go in, and nothing comes back.
func (l *Lab) Socket() (*net.UDPConn, error) {
	socket, err := net.ListenUDP("udp4", net.UDPAddrFromAddrPort(loopback(0)))
	if err != nil {
		return nil, err
	}
	l.OnClose(socket.Close)
	return socket, nil
}

// AddressOf returns where a socket listens.
func AddressOf(socket *net.UDPConn) netip.AddrPort {
	return netip.MustParseAddrPort(socket.LocalAddr().String())
}
