package client

import (
	"context"
	"slices"
	"sync"

	"connectrpc.com/connect/v2"
	"google.golang.org/protobuf/proto"

	"github.com/fedrelay/fedrelay/relay/apiv1"
	"github.com/fedrelay/fedrelay/relay/apiv1/apiv1connect"
)

const (
	// sendsInFlight is how many calls to a domain may be under way before further
	// small ones wait, and go together.
	sendsInFlight = 2
	// A Send is small up to these, and a joint call full at sixteen times them.
	smallMessages = 64
	smallBytes    = 32 << 10
	jointFactor   = 16
)

// coalescer makes one SendMany of the small Sends that many goroutines make to
// one domain, since an HTTP request costs ten times what its message does. A
// Send waits only while others to its domain are under way, and gets the result
// that it would have got alone.
type coalescer struct {
	apiv1connect.MessageServiceClient

	mu    sync.Mutex
	lines map[string]*line // by domain
}

type line struct {
	inFlight int
	waiting  []*joint
}

// joint is one call on behalf of several. It is abandoned when they all are.
type joint struct {
	sends           []*apiv1.SendRequest
	messages, bytes int
	callers         int
	ctx             context.Context
	cancel          context.CancelFunc

	done chan struct{}
	res  *apiv1.SendManyResponse
	err  error
}

func (c *coalescer) Send(ctx context.Context, req *apiv1.SendRequest) (*apiv1.SendResponse, error) {
	_, ownHeaders := connect.CallInfoForClientContext(ctx)
	if ownHeaders || len(req.GetTo()) != 1 || len(req.GetMessages()) > smallMessages || proto.Size(req) > smallBytes {
		return c.MessageServiceClient.Send(ctx, req)
	}
	domain := req.GetTo()[0]
	j, i := c.join(domain, req)
	if j == nil {
		defer c.next(domain)
		return c.MessageServiceClient.Send(ctx, req)
	}
	select {
	case <-j.done:
		if connect.CodeOf(j.err) == connect.CodeUnavailable {
			return nil, j.err
		}
		if results := j.res.GetResults(); i < len(results) && results[i].GetResponse() != nil {
			return results[i].GetResponse(), nil
		}
	case <-ctx.Done():
		c.leave(j)
	}
	// Alone, it fails in the usual form.
	return c.MessageServiceClient.Send(ctx, req)
}

// join returns nil if the caller may go ahead by itself. Otherwise it adds the
// request to a joint call, and returns its index there.
func (c *coalescer) join(domain string, req *apiv1.SendRequest) (j *joint, index int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	l := c.lines[domain]
	if l == nil {
		l = new(line)
		c.lines[domain] = l
	}
	if l.inFlight < sendsInFlight {
		l.inFlight++
		return nil, 0
	}
	if n := len(l.waiting); n > 0 {
		j = l.waiting[n-1]
	}
	if j == nil || j.callers == 0 || j.messages >= jointFactor*smallMessages || j.bytes >= jointFactor*smallBytes {
		j = &joint{done: make(chan struct{})}
		j.ctx, j.cancel = context.WithCancel(context.Background())
		l.waiting = append(l.waiting, j)
	}
	// A copy, as a caller that gives up may go on to change its request.
	j.sends = append(j.sends, proto.CloneOf(req))
	j.callers, j.messages, j.bytes = j.callers+1, j.messages+max(1, len(req.GetMessages())), j.bytes+proto.Size(req)
	return j, len(j.sends) - 1
}

func (c *coalescer) leave(j *joint) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if j.callers--; j.callers == 0 {
		j.cancel()
	}
}

// next gives a finished call's place to the joint call that has waited longest.
func (c *coalescer) next(domain string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	l := c.lines[domain]
	if len(l.waiting) == 0 {
		if l.inFlight--; l.inFlight == 0 {
			delete(c.lines, domain)
		}
		return
	}
	j := l.waiting[0]
	l.waiting = slices.Delete(l.waiting, 0, 1)
	go func() {
		defer j.cancel()
		j.res, j.err = c.SendMany(j.ctx, &apiv1.SendManyRequest{Sends: j.sends})
		close(j.done)
		c.next(domain)
	}()
}
