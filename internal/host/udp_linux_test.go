package host

import (
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"golang.org/x/net/ipv4"
	"golang.org/x/sys/unix"
)

func TestTrainIsReadAsItsDatagrams(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	conn, err := listenUDP("127.0.0.1:0")
	must(err)
	defer conn.Close()
	socket, _ := conn.(*udpSocket)
	sender, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.MustParseAddrPort(conn.LocalAddr().String())))
	must(err)
	defer func() { _ = sender.Close() }()

	want := []string{"aaa", "bbb", "ccc", "ddd", "e", "alone"}
	header := unix.Cmsghdr{Level: unix.SOL_UDP, Type: unix.UDP_SEGMENT}
	header.SetLen(unix.CmsgLen(2))
	control := make([]byte, unix.CmsgSpace(2))
	_, err = binary.Encode(control, binary.NativeEndian, header)
	must(err)
	binary.NativeEndian.PutUint16(control[unix.CmsgLen(0):], 3)
	_, _, err = sender.WriteMsgUDP([]byte(strings.Join(want[:5], "")), control, nil)
	must(err)
	for _, datagram := range []string{"", "alone"} {
		_, err = sender.Write([]byte(datagram))
		must(err)
	}

	paced := 0
	socket.SetPace(func(_ netip.AddrPort, packets int) { paced += packets })
	var got []string
	for len(got) < len(want) {
		batch := []ipv4.Message{{Buffers: [][]byte{make([]byte, 8)}}, {Buffers: [][]byte{make([]byte, 8)}}}
		n, err := socket.ReadBatch(batch, 0)
		must(err)
		for _, m := range batch[:n] {
			if got = append(got, string(m.Buffers[0][:m.N])); m.Addr.String() != sender.LocalAddr().String() {
				t.Errorf("a datagram came from %v", m.Addr)
			}
		}
	}
	if !slices.Equal(got, want) || paced != len(want) {
		t.Errorf("got %q, of which %d were paced", got, paced)
	}
}
