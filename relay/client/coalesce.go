package client

import (
	"context"
	"slices"
	"sync"
	"time"

	"connectrpc.com/connect/v2"
	"google.golang.org/protobuf/proto"

	"github.com/fedrelay/fedrelay/relay/apiv1"
	"github.com/fedrelay/fedrelay/relay/apiv1/apiv1connect"
)

const (
	// sendsInFlight is how many calls a lane may have under way before further
	// small ones wait, and go together.
	sendsInFlight = 2
	// A Send is small up to these, and a joint one full at sixteen times them.
	smallMessages = 64
	smallBytes    = 32 << 10
	jointFactor   = 16
)

// coalescer makes one call of the small Sends that many goroutines make to one
// mailbox, since an HTTP request costs ten times what its message does. A Send
// waits only while others are under way, and gets the result that it would
// have got alone.
type coalescer struct {
	apiv1connect.MessageServiceClient

	mu    sync.Mutex
	lanes map[laneName]*lane
}

type laneName struct {
	to, mailbox string
	ttl         time.Duration
	hasTTL      bool
}

type lane struct {
	inFlight int
	waiting  []*joint
}

// joint is one call on behalf of several. It is abandoned when they all are.
type joint struct {
	req     *apiv1.SendRequest
	bytes   int
	callers int
	ctx     context.Context
	cancel  context.CancelFunc

	done chan struct{}
	res  *apiv1.SendResponse
	err  error
}

func (c *coalescer) Send(ctx context.Context, req *apiv1.SendRequest) (*apiv1.SendResponse, error) {
	n := len(req.GetMessages())
	_, ownHeaders := connect.CallInfoForClientContext(ctx)
	if ownHeaders || len(req.GetTo()) != 1 || req.GetListDuplicates() || n == 0 || n > smallMessages || proto.Size(req) > smallBytes {
		return c.MessageServiceClient.Send(ctx, req)
	}
	name := laneName{req.GetTo()[0], req.GetMailbox(), req.GetTtl().AsDuration(), req.GetTtl() != nil}
	j, first := c.join(name, req)
	if j == nil {
		defer c.next(name)
		return c.MessageServiceClient.Send(ctx, req)
	}
	select {
	case <-j.done:
	case <-ctx.Done():
		c.leave(j)
		return c.MessageServiceClient.Send(ctx, req) // It fails at once, in the usual form.
	}
	if connect.CodeOf(j.err) == connect.CodeUnavailable {
		return nil, j.err
	} else if j.err != nil {
		// The refusal changed nothing, and may be another caller's.
		return c.MessageServiceClient.Send(ctx, req)
	}
	from, _ := slices.BinarySearch(j.res.GetDuplicateIndexes(), uint32(first))
	to, _ := slices.BinarySearch(j.res.GetDuplicateIndexes(), uint32(first+n))
	return &apiv1.SendResponse{Accepted: uint32(n - (to - from)), Duplicates: uint32(to - from)}, nil
}

// join returns nil if the caller may go ahead by itself. Otherwise it adds the
// messages to a joint call, and returns where they start.
func (c *coalescer) join(name laneName, req *apiv1.SendRequest) (j *joint, first int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	l := c.lanes[name]
	if l == nil {
		l = new(lane)
		c.lanes[name] = l
	}
	if l.inFlight < sendsInFlight {
		l.inFlight++
		return nil, 0
	}
	if n := len(l.waiting); n > 0 {
		j = l.waiting[n-1]
	}
	// A copy, as a caller that gives up may go on to change its request.
	req = proto.CloneOf(req)
	if j == nil || j.callers == 0 || len(j.req.Messages) >= jointFactor*smallMessages || j.bytes >= jointFactor*smallBytes {
		j = &joint{done: make(chan struct{}), req: &apiv1.SendRequest{To: req.GetTo(), Mailbox: name.mailbox, Ttl: req.GetTtl(), ListDuplicates: true}}
		j.ctx, j.cancel = context.WithCancel(context.Background())
		l.waiting = append(l.waiting, j)
	}
	first = len(j.req.Messages)
	j.req.Messages = append(j.req.Messages, req.GetMessages()...)
	j.callers, j.bytes = j.callers+1, j.bytes+proto.Size(req)
	return j, first
}

func (c *coalescer) leave(j *joint) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if j.callers--; j.callers == 0 {
		j.cancel()
	}
}

// next gives a finished call's place to the joint call that has waited longest.
func (c *coalescer) next(name laneName) {
	c.mu.Lock()
	defer c.mu.Unlock()
	l := c.lanes[name]
	if len(l.waiting) == 0 {
		if l.inFlight--; l.inFlight == 0 {
			delete(c.lanes, name)
		}
		return
	}
	j := l.waiting[0]
	l.waiting = slices.Delete(l.waiting, 0, 1)
	go func() {
		defer j.cancel()
		j.res, j.err = c.MessageServiceClient.Send(j.ctx, j.req)
		close(j.done)
		c.next(name)
	}()
}
