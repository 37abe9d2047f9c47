package lab

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// maxTrainsInFlight bounds one direction of a link. Past it the socket's
	// buffer fills, and the kernel drops packets as a router would.
	maxTrainsInFlight = 1 << 15
	socketBufferBytes = 16 << 20 // The kernel lowers it to what is allowed.
	maxQueueing       = 500 * time.Millisecond
)

// Conditions are what a link does to each datagram, in either direction.
type Conditions struct {
	// Delay is half of the round trip.
	Delay time.Duration
	// Loss is the chance of being dropped; 1 cuts the link.
	Loss float64
	// Seed makes links that are created with the same one drop the same datagrams,
	// counted from their first. Zero leaves that to chance.
	Seed uint64
	// BytesPerSecond, if set, makes datagrams queue, and drops them past maxQueueing.
	BytesPerSecond int
}

// Link is a UDP proxy between two addresses. Each end knows the other by a
// socket of the link, so both may dial.
type Link struct {
	// A is where the second end reaches the first, and B the reverse.
	A, B netip.AddrPort

	conditions   atomic.Pointer[Conditions]
	bytes, cutAt atomic.Int64
}

// train is the datagrams of one system call, end to end. Passing them on whole
// keeps the link from being what a benchmark measures.
type train struct {
	data []byte
	size int // of each datagram but the last
	due  time.Time
}

// NewLink joins the sockets at a and b.
func (l *Lab) NewLink(a, b netip.AddrPort, c Conditions) (*Link, error) {
	var carriers sync.WaitGroup
	l.OnClose(func() error { carriers.Wait(); return nil }) // After the sockets close.
	asA, errA := l.linkSocket()
	asB, errB := l.linkSocket()
	if err := errors.Join(errA, errB); err != nil {
		return nil, err
	}
	link := &Link{A: AddressOf(asA), B: AddressOf(asB)}
	link.Set(c)
	carry := func(direction uint64, in, out *net.UDPConn, to netip.AddrPort) {
		dice := rand.New(rand.NewPCG(cmp.Or(c.Seed, rand.Uint64()), direction)) //nolint:gosec // No secret.
		inFlight := make(chan train, maxTrainsInFlight)
		carriers.Go(func() { link.receive(in, dice, inFlight) })
		carriers.Go(func() { deliver(inFlight, out, to) })
	}
	carry(0, asB, asA, b)
	carry(1, asA, asB, a)
	return link, nil
}

func (l *Lab) linkSocket() (*net.UDPConn, error) {
	socket, err := l.Socket()
	if err != nil {
		return nil, err
	}
	_ = socket.SetReadBuffer(socketBufferBytes) // Some systems refuse, and keep their default.
	return socket, receiveTrains(socket)
}

// Set changes the conditions, for the datagrams that enter from now on.
func (l *Link) Set(c Conditions) { l.conditions.Store(&c) }

// CutAt has the link drop everything once Bytes is past a count; zero is never.
func (l *Link) CutAt(bytes int64) { l.cutAt.Store(bytes) }

// Bytes returns the UDP payload that both ends have sent, lost or not.
func (l *Link) Bytes() int64 { return l.bytes.Load() }

func (l *Link) receive(socket *net.UDPConn, dice *rand.Rand, inFlight chan<- train) {
	defer close(inFlight)
	buffer, control := make([]byte, 1<<16), make([]byte, 64)
	var freeAt time.Time // when all that has queued will have left
	for {
		n, controlLen, _, _, err := socket.ReadMsgUDPAddrPort(buffer, control)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil || n == 0 {
			continue
		}
		c, size := l.conditions.Load(), cmp.Or(datagramSize(control[:controlLen]), n)
		if total, cutAt := l.bytes.Add(int64(n)), l.cutAt.Load(); 0 < cutAt && cutAt < total {
			continue
		}
		now, kept := time.Now(), make([]byte, 0, n)
		if freeAt.Before(now) {
			freeAt = now
		}
		for datagram := range slices.Chunk(buffer[:n], size) {
			if dice.Float64() < c.Loss || freeAt.Sub(now) > maxQueueing {
				continue
			}
			if kept = append(kept, datagram...); c.BytesPerSecond > 0 {
				freeAt = freeAt.Add(time.Duration(len(datagram)) * time.Second / time.Duration(c.BytesPerSecond))
			}
		}
		if len(kept) > 0 {
			inFlight <- train{kept, size, freeAt.Add(c.Delay)}
		}
	}
}

func deliver(inFlight <-chan train, socket *net.UDPConn, to netip.AddrPort) {
	for t := range inFlight {
		time.Sleep(time.Until(t.due))
		var control []byte
		if len(t.data) > t.size {
			control = trainControl(t.size)
		}
		_, _, _ = socket.WriteMsgUDPAddrPort(t.data, control, to) // A failure is one more loss.
	}
}
