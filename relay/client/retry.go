package client

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	mathrand "math/rand/v2"
	"net"
	"slices"
	"strings"
	"time"

	"connectrpc.com/connect/v2"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/fedrelay/fedrelay/relay/apiv1"
	"github.com/fedrelay/fedrelay/relay/apiv1/apiv1connect"
)

const (
	firstPause   = 50 * time.Millisecond
	longestPause = 3 * time.Second
)

// patience is for how long a call is repeated.
type patience time.Duration

// repeat makes attempts until one succeeds or fails for good, or time is up. It
// returns the last one's error, so that the caller still learns the reason.
func (p patience) repeat(ctx context.Context, attempt func() error) error {
	start := time.Now()
	for failures := 1; ; failures++ {
		err := attempt()
		left := time.Duration(p) - time.Since(start)
		if err == nil || left <= 0 || errors.Is(err, ctx.Err()) || !passes(err) {
			return err
		}
		if !sleep(ctx, min(left, backoff(firstPause, longestPause, failures))) {
			return fmt.Errorf("%w (until %w)", err, ctx.Err())
		}
	}
}

// backoff doubles with each failure. It is cut by up to half at random, so that
// those who failed together do not return together.
func backoff(first, longest time.Duration, failures int) time.Duration {
	d := min(first<<min(max(failures-1, 0), 20), longest)
	return d - mathrand.N(d/2) //nolint:gosec // Jitter is no secret.
}

// sleep reports whether ctx outlasted d.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

// passes reports whether the same call may succeed later.
func passes(err error) bool {
	if detail := Detail(err); detail != nil {
		return detail.GetRetryable()
	}
	if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); untrusted {
		return false
	}
	_, broken := errors.AsType[*net.OpError](err)
	code := connect.CodeOf(err)
	return broken || errors.Is(err, io.ErrUnexpectedEOF) || code == connect.CodeUnavailable || code == connect.CodeDeadlineExceeded
}

// repeatable reports whether a call does no harm if it is made twice. An admin
// call that changes something is safe only by its operation id.
func repeatable(method protoreflect.MethodDescriptor) bool {
	switch method.Parent().FullName() {
	case apiv1connect.MessageServiceName, apiv1connect.RecordServiceName:
		return true
	}
	harmless := []string{"Status", "Get", "List", "Peek", "Check", "Verify", "Reload"}
	return operationID(method) != nil ||
		slices.ContainsFunc(harmless, func(verb string) bool { return strings.HasPrefix(string(method.Name()), verb) })
}

func operationID(method protoreflect.MethodDescriptor) protoreflect.FieldDescriptor {
	return method.Input().Fields().ByName("operation_id")
}

// onceKey marks the context of a caller that does its own repeating.
type onceKey struct{}

func (p patience) intercept(next connect.ClientFunc) connect.ClientFunc {
	return func(ctx context.Context, spec connect.Spec) (connect.ClientStream, error) {
		method, known := spec.Schema.(protoreflect.MethodDescriptor)
		if p <= 0 || !known || spec.StreamType != connect.StreamTypeUnary || !repeatable(method) || ctx.Value(onceKey{}) != nil {
			return next(ctx, spec)
		}
		return &heldCall{exchange: func(req, res proto.Message) error {
			if field := operationID(method); field != nil && !req.ProtoReflect().Has(field) {
				req = proto.Clone(req) // The caller may use its request for another operation.
				req.ProtoReflect().Set(field, protoreflect.ValueOfString(rand.Text()))
			}
			once := connect.NewClient(transportFunc(next))
			return p.repeat(ctx, func() error { return once.CallUnary(ctx, spec, req, res) })
		}}, nil
	}
}

type transportFunc connect.ClientFunc

func (f transportFunc) NewClientStream(ctx context.Context, spec connect.Spec) (connect.ClientStream, error) {
	return f(ctx, spec)
}

// heldCall is a unary call that keeps its request until the answer is asked for.
type heldCall struct {
	request  proto.Message
	exchange func(req, res proto.Message) error
}

func (c *heldCall) Send(msg any) error {
	c.request, _ = msg.(proto.Message) // Generated code passes nothing else.
	return nil
}

func (c *heldCall) Receive(msg any) error {
	response, _ := msg.(proto.Message)
	return c.exchange(c.request, response)
}

func (*heldCall) SendHeaders() error { return nil }
func (*heldCall) CloseSend() error   { return nil }
func (*heldCall) Close() error       { return nil }

// resender repeats a Send from above the coalescer. Below it, one that waits for
// room in a queue would keep its place in flight, and hold up the others.
type resender struct {
	apiv1connect.MessageServiceClient
	joined   *coalescer
	patience patience
}

func (r resender) Send(ctx context.Context, req *apiv1.SendRequest) (res *apiv1.SendResponse, err error) {
	err = r.patience.repeat(ctx, func() error {
		res, err = r.joined.Send(ctx, req)
		return err
	})
	return res, err
}
