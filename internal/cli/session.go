package cli

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"connectrpc.com/connect/v2"
	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	"github.com/fedrelay/fedrelay/internal/keys"
	"github.com/fedrelay/fedrelay/internal/node"
	"github.com/fedrelay/fedrelay/internal/refusal"
	"github.com/fedrelay/fedrelay/relay/client"
)

const (
	// callTimeout is past the longest wait that a call may ask for.
	callTimeout = 90 * time.Second
	// maxWait is that longest wait.
	maxWait       = time.Minute
	retryInterval = 100 * time.Millisecond
)

// session is a command's way to the relay that runs in its directory.
type session struct {
	api     *client.Client
	app     *app
	address string
	// patience is how long a call is repeated while the relay is away. That
	// only starts once it has answered: a relay that never ran is a mistake.
	patience time.Duration
	answered bool
}

// online adapts the body of a command that needs a running relay.
func (a *app) online(body func(ctx context.Context, s *session, args []string) error) func(*cobra.Command, []string) error {
	return action(func(ctx context.Context, args []string) error {
		s, err := a.connect()
		if err != nil {
			return err
		}
		defer s.api.Close()
		return body(ctx, s, args)
	})
}

func (a *app) connect() (*session, error) {
	api, err := node.FindAPI(a.host, a.dir)
	if err != nil {
		return nil, err
	}
	token, err := keys.LoadToken(a.host, api.TokenFile)
	if err != nil {
		return nil, err
	}
	s, scheme := &session{app: a, address: api.Address}, "http://"
	if api.TLS != nil {
		scheme = "https://"
	}
	s.api, err = client.Dial(scheme+s.address, token, client.WithTLS(api.TLS), client.WithRetry(0))
	return s, err
}

// call makes a call, and repeats it within the session's patience if the relay
// has gone away. Every call is idempotent, by an id or by nature.
func call[Req, Res proto.Message](ctx context.Context, s *session, method func(context.Context, Req) (Res, error), req Req) (Res, error) {
	var away time.Time
	for {
		attempt, cancel := context.WithTimeout(ctx, callTimeout)
		res, err := method(attempt, req)
		cancel()
		if err == nil {
			s.answered = true
			return res, nil
		}
		if away.IsZero() {
			if _, err := proto.Marshal(req); err != nil {
				return res, usagef("an argument is not UTF-8; only payloads and values may be any bytes")
			}
			away = time.Now()
			if s.answered && s.patience > 0 && isAway(err) && ctx.Err() == nil {
				s.app.note("the relay has gone away; waiting for it")
			}
		}
		if !s.answered || !isAway(err) || time.Since(away) >= s.patience || !pause(ctx) {
			return res, callError{err, s.address}
		}
	}
}

// pause waits before another attempt, and reports whether to make it.
func pause(ctx context.Context) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(retryInterval):
		return true
	}
}

func reasonOf(err error) refusal.Reason { return refusal.Reason(client.Reason(err)) }

func isAway(err error) bool { return reasonOf(err) == "" || reasonOf(err) == refusal.Unavailable }

// isStopped reports whether nothing listens at the API's address, or something
// that does not know this directory's token.
func isStopped(err error) bool {
	return errors.Is(err, syscall.ECONNREFUSED) || reasonOf(err) == refusal.Unauthenticated
}

// inDoubt reports whether a call failed in a way that leaves open if it took effect.
func inDoubt(err error) bool { return errors.As(err, new(callError)) && isAway(err) && !isStopped(err) }

// callError words a failed call for a person.
type callError struct {
	err     error
	address string
}

func (e callError) Unwrap() error { return e.err }

func (e callError) Error() string {
	text := e.err.Error()
	if failure, ok := errors.AsType[*connect.Error](e.err); ok {
		text = failure.Message()
	}
	switch reason := reasonOf(e.err); {
	case reason == refusal.Unauthenticated:
		return fmt.Sprintf("%s: the relay at %s does not know this directory's token; "+
			"if it is another relay, give each its own api in relay.toml, and else restart it", reason, e.address)
	case reason != "":
		return text
	case errors.Is(e.err, context.Canceled):
		return "interrupted"
	case errors.Is(e.err, syscall.ECONNREFUSED):
		return fmt.Sprintf(`%s: the relay is not running at %s; start it with "fedrelay serve"`, refusal.Unavailable, e.address)
	}
	return fmt.Sprintf("%s: no answer from the relay at %s: %s", refusal.Unavailable, e.address, text)
}
