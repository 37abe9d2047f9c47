package host

import (
	"cmp"
	"encoding/binary"
	"net"
	"net/netip"

	"golang.org/x/net/ipv4"
	"golang.org/x/sys/unix"
)

// udpSocket is a [PacedSocket]. It takes from the kernel a train of one sender's
// datagrams at a time (UDP_GRO), which quic-go's own reader does not.
type udpSocket struct {
	*net.UDPConn
	pace                  func(from netip.AddrPort, packets int)
	buffer, controlBuffer []byte

	// What is left of the last train.
	train, control []byte
	size           int // of each datagram but the last
	from           *net.UDPAddr
}

func listenUDP(address string) (net.PacketConn, error) {
	conn, err := net.ListenPacket("udp", address)
	socket, ok := conn.(*net.UDPConn)
	if !ok {
		return conn, err
	}
	if raw, err := socket.SyscallConn(); err == nil {
		// A kernel that cannot delivers datagrams singly.
		_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_UDP, unix.UDP_GRO, 1) })
	}
	return &udpSocket{UDPConn: socket, buffer: make([]byte, 1<<16), controlBuffer: make([]byte, 128)}, nil
}

func (s *udpSocket) SetPace(pace func(netip.AddrPort, int)) { s.pace = pace }

// ReadBatch is how quic-go reads a socket that has it, from one goroutine.
func (s *udpSocket) ReadBatch(messages []ipv4.Message, _ int) (n int, _ error) {
	for len(s.train) == 0 {
		size, controlSize, _, from, err := s.ReadMsgUDP(s.buffer, s.controlBuffer)
		if err != nil {
			return 0, err
		}
		s.train, s.control, s.from = s.buffer[:size], s.controlBuffer[:controlSize], from
		s.size = cmp.Or(DatagramSize(s.control), size)
	}
	for ; n < len(messages) && len(s.train) > 0; n++ {
		m, size := &messages[n], min(s.size, len(s.train))
		m.N, m.NN, m.Addr = copy(m.Buffers[0], s.train[:size]), copy(m.OOB, s.control), s.from
		s.train = s.train[size:]
	}
	if s.pace != nil {
		s.pace(s.from.AddrPort(), n)
	}
	return n, nil
}

// DatagramSize reads from a train's control messages the size of its
// datagrams, or 0 for a single one.
func DatagramSize(control []byte) int {
	for len(control) > 0 {
		header, data, rest, err := unix.ParseOneSocketControlMessage(control)
		if err != nil {
			break
		}
		if header.Level == unix.SOL_UDP && header.Type == unix.UDP_GRO && len(data) >= 4 {
			return int(binary.NativeEndian.Uint32(data))
		}
		control = rest
	}
	return 0
}
