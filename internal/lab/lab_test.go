package lab_test

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"net"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/fedrelay/fedrelay/internal/cli"
	"github.com/fedrelay/fedrelay/internal/lab"
	"github.com/fedrelay/fedrelay/relay/apiv1"
)

// TestMain lets this binary stand in for fedrelay.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && os.Args[1] == "serve" {
		os.Exit(cli.Run(context.Background(), os.Args[1:], os.Stdin, os.Stdout, os.Stderr))
	}
	goleak.VerifyTestMain(m)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newLab(t *testing.T) *lab.Lab {
	l, err := lab.New(t.TempDir())
	check(t, err)
	t.Cleanup(func() {
		check(t, l.Close())
		if _, err := os.Stat(l.Dir); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("the directory is left: %v", err)
		}
	})
	return l
}

func TestMessageOutlivesKill(t *testing.T) {
	l, ctx := newLab(t), t.Context()
	a, err := l.NewRelay(os.Args[:1], "a.example")
	check(t, err)
	b, err := l.NewRelay(os.Args[:1], "b.example")
	check(t, err)
	link, err := l.JoinThrough(a, b, lab.Conditions{Delay: time.Millisecond})
	check(t, err)

	check(t, a.Start(ctx))
	payload := []byte("hello")
	_, err = a.Client.Send(ctx, &apiv1.SendRequest{To: []string{b.Domain}, Mailbox: "in", Messages: []*apiv1.Message{{Id: "1", Payload: payload}}})
	check(t, err)
	check(t, errors.Join(a.Kill(), a.Start(ctx), b.Start(ctx)))
	res, err := b.Client.Fetch(ctx, &apiv1.FetchRequest{Mailbox: "in", Wait: durationpb.New(time.Minute)})
	check(t, err)
	if got := res.GetDeliveries(); len(got) != 1 || !bytes.Equal(got[0].GetMessage().GetPayload(), payload) || link.Bytes() == 0 {
		t.Errorf("fetched %v, and the link carried %d bytes", got, link.Bytes())
	}
	if u, err := a.Usage(); runtime.GOOS == "linux" && (err != nil || u.CPU <= 0 || u.RSS <= 0 || u.PeakRSS < u.RSS) {
		t.Errorf("usage is %+v, %v", u, err)
	}
	check(t, b.Stop())
}

func TestFailedStartShowsLog(t *testing.T) {
	l := newLab(t)
	r, err := l.NewRelay(os.Args[:1], "a.example")
	check(t, err)
	check(t, os.RemoveAll(r.Dir))
	if err := r.Start(t.Context()); err == nil || !strings.Contains(err.Error(), "relay.toml") {
		t.Errorf("Start gave %v", err)
	}
}

func TestLinkDelaysAndLoses(t *testing.T) {
	l := newLab(t)
	a, err := l.Socket()
	check(t, err)
	b, err := l.Socket()
	check(t, err)
	const delay = 30 * time.Millisecond
	link, err := l.NewLink(lab.AddressOf(a), lab.AddressOf(b), lab.Conditions{Loss: 1})
	check(t, err)
	send := func(from *net.UDPConn, text string) {
		to := link.B
		if from == b {
			to = link.A
		}
		_, err := from.WriteToUDPAddrPort([]byte(text), to)
		check(t, err)
	}

	send(a, "lost")
	for link.Bytes() == 0 {
		time.Sleep(time.Millisecond)
	}
	link.Set(lab.Conditions{Delay: delay})
	start, buffer := time.Now(), make([]byte, 16)
	for _, hop := range [][2]*net.UDPConn{{a, b}, {b, a}} {
		send(hop[0], "kept")
		check(t, hop[1].SetReadDeadline(time.Now().Add(time.Minute)))
		n, err := hop[1].Read(buffer)
		check(t, err)
		if string(buffer[:n]) != "kept" {
			t.Errorf("received %q", buffer[:n])
		}
	}
	if took := time.Since(start); took < 2*delay || link.Bytes() != 12 {
		t.Errorf("the round trip took %v, and the link counted %d bytes", took, link.Bytes())
	}
}

func TestLinksOfOneSeedLoseAlike(t *testing.T) {
	const sent = 64
	survivors := func(seed uint64) (numbers []byte) {
		l := newLab(t)
		a, err := l.Socket()
		check(t, err)
		b, err := l.Socket()
		check(t, err)
		link, err := l.NewLink(lab.AddressOf(a), lab.AddressOf(b), lab.Conditions{Loss: 0.5, Seed: seed})
		check(t, err)
		for n := range byte(sent) {
			_, err := a.WriteToUDPAddrPort([]byte{n}, link.B)
			check(t, err)
		}
		for link.Bytes() < sent {
			time.Sleep(time.Millisecond)
		}
		link.Set(lab.Conditions{})
		_, err = a.WriteToUDPAddrPort([]byte{sent}, link.B)
		check(t, errors.Join(err, b.SetReadDeadline(time.Now().Add(time.Minute))))
		for buffer := make([]byte, 1); ; numbers = append(numbers, buffer[0]) {
			_, err := b.Read(buffer)
			if check(t, err); buffer[0] == sent {
				return numbers
			}
		}
	}
	if first, again, other := survivors(1), survivors(1), survivors(2); !bytes.Equal(first, again) || bytes.Equal(first, other) {
		t.Errorf("one seed let through %v and then %v, and another %v", first, again, other)
	}
}
