package client_test

import (
	"context"
	"log/slog"

	"github.com/fedrelay/fedrelay/internal/lab"
	"github.com/fedrelay/fedrelay/relay"
	"github.com/fedrelay/fedrelay/relay/apiv1"
)

var quiet = slog.New(slog.DiscardHandler)

// served is a real relay in this process, whose addresses outlast a restart.
type served struct {
	*lab.Relay
	running *relay.Relay
}

// twoRelays starts a.example and b.example, which are peers.
func twoRelays() (a, b *served, cleanUp func()) {
	l, err := lab.New("")
	check(err)
	create := func(domain string) *served {
		r, err := l.NewRelay(nil, domain)
		check(err)
		return &served{Relay: r}
	}
	a, b = create("a.example"), create("b.example")
	check(lab.Join(a.Relay, b.Relay))
	a.start()
	b.start()
	return a, b, func() {
		a.stop()
		b.stop()
		check(l.Close())
	}
}

func (s *served) start() {
	var err error
	s.running, err = relay.Open(s.Dir, relay.WithLogger(quiet))
	check(err)
}

func (s *served) stop() {
	if s.running != nil {
		check(s.running.Close())
		s.running = nil
	}
}

// send sends to b.example. Each text is both id and payload.
func (s *served) send(mailbox string, texts ...string) {
	_, err := s.running.Client().Send(context.Background(), letters(mailbox, texts...))
	check(err)
}

func letters(mailbox string, texts ...string) *apiv1.SendRequest {
	req := &apiv1.SendRequest{To: []string{"b.example"}, Mailbox: mailbox}
	for _, text := range texts {
		req.Messages = append(req.Messages, &apiv1.Message{Id: text, Payload: []byte(text)})
	}
	return req
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}
