package client

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"connectrpc.com/connect/v2"

	"github.com/fedrelay/fedrelay/relay/apiv1"
	"github.com/fedrelay/fedrelay/relay/apiv1/apiv1connect"
)

// slowRelay takes a second for each call. It knows the ids that start with
// "old", and refuses a call that has the id "bad".
type slowRelay struct {
	apiv1connect.MessageServiceClient
	mu    sync.Mutex
	calls []string
}

func (r *slowRelay) Send(ctx context.Context, req *apiv1.SendRequest) (*apiv1.SendResponse, error) {
	many, err := r.SendMany(ctx, &apiv1.SendManyRequest{Sends: []*apiv1.SendRequest{req}})
	if err == nil && many.GetResults()[0].GetError() != nil {
		err = connect.NewError(connect.CodeAlreadyExists, "ID_REUSED")
	}
	if err != nil {
		return nil, err
	}
	return many.GetResults()[0].GetResponse(), nil
}

func (r *slowRelay) SendMany(ctx context.Context, req *apiv1.SendManyRequest) (*apiv1.SendManyResponse, error) {
	if ctx.Err() != nil {
		return nil, connect.NewError(connect.CodeCanceled, "canceled")
	}
	var ids []string
	many := new(apiv1.SendManyResponse)
	for _, send := range req.GetSends() {
		result := &apiv1.SendResult{Response: new(apiv1.SendResponse)}
		for _, m := range send.GetMessages() {
			switch ids = append(ids, m.GetId()); {
			case m.GetId() == "bad":
				result = &apiv1.SendResult{Error: &apiv1.ErrorDetail{Reason: "ID_REUSED"}}
			case strings.HasPrefix(m.GetId(), "old"):
				result.Response.Duplicates++
			default:
				result.Response.Accepted++
			}
		}
		many.Results = append(many.Results, result)
	}
	r.mu.Lock()
	r.calls = append(r.calls, strings.Join(ids, "+"))
	r.mu.Unlock()
	time.Sleep(time.Second)
	return many, nil
}

func TestSendsThatGoTogetherGetTheirOwnResults(t *testing.T) {
	for name, c := range map[string]struct{ sends, results, calls []string }{
		"counts": {
			[]string{"a", "b", "c old1", "old2 old3", "d", "elsewhere"},
			[]string{"1 0", "1 0", "1 1", "0 2", "1 0", "1 0"},
			[]string{"a", "b", "c+old1+old2+old3+d", "elsewhere"},
		},
		"a refusal": {
			[]string{"a", "b", "c", "bad"},
			[]string{"1 0", "1 0", "1 0", "already_exists"},
			[]string{"a", "b", "bad", "c+bad"},
		},
		"one gives up": {[]string{"a", "b", "hasty", "c"}, []string{"1 0", "1 0", "canceled", "1 0"}, []string{"a", "b", "hasty+c"}},
		"all give up":  {[]string{"a", "b", "hasty"}, []string{"1 0", "1 0", "canceled"}, []string{"a", "b"}},
	} {
		synctest.Test(t, func(t *testing.T) {
			relay := new(slowRelay)
			sender := &coalescer{MessageServiceClient: relay, lines: map[string]*line{}}
			results := make([]string, len(c.sends))
			for i, ids := range c.sends {
				req, patience := &apiv1.SendRequest{To: []string{fmt.Sprint(ids == "elsewhere")}, Mailbox: ids}, time.Minute
				for id := range strings.FieldsSeq(ids) {
					req.Messages = append(req.Messages, &apiv1.Message{Id: id})
				}
				if ids == "hasty" {
					patience = time.Second / 2
				}
				go func() {
					ctx, cancel := context.WithTimeout(context.Background(), patience)
					defer cancel()
					res, err := sender.Send(ctx, req)
					if results[i] = fmt.Sprint(res.GetAccepted(), res.GetDuplicates()); err != nil {
						results[i] = connect.CodeOf(err).String()
					}
				}()
				time.Sleep(time.Millisecond)
			}
			time.Sleep(time.Minute)
			synctest.Wait()
			if slices.Sort(relay.calls); !slices.Equal(results, c.results) || !slices.Equal(relay.calls, c.calls) || len(sender.lines) > 0 {
				t.Errorf("%s: got %q from the calls %q, with %d lines left", name, results, relay.calls, len(sender.lines))
			}
		})
	}
}
