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
	if ctx.Err() != nil {
		return nil, connect.NewError(connect.CodeCanceled, "canceled")
	}
	var ids []string
	res := new(apiv1.SendResponse)
	for i, m := range req.GetMessages() {
		if ids = append(ids, m.GetId()); !strings.HasPrefix(m.GetId(), "old") {
			res.Accepted++
		} else if res.Duplicates++; req.GetListDuplicates() {
			res.DuplicateIndexes = append(res.DuplicateIndexes, uint32(i))
		}
	}
	r.mu.Lock()
	r.calls = append(r.calls, strings.Join(ids, "+"))
	r.mu.Unlock()
	if time.Sleep(time.Second); slices.Contains(ids, "bad") {
		return nil, connect.NewError(connect.CodeAlreadyExists, "ID_REUSED")
	}
	return res, nil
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
			[]string{"a", "b", "bad", "c", "c+bad"},
		},
		"one gives up": {[]string{"a", "b", "hasty", "c"}, []string{"1 0", "1 0", "canceled", "1 0"}, []string{"a", "b", "hasty+c"}},
		"all give up":  {[]string{"a", "b", "hasty"}, []string{"1 0", "1 0", "canceled"}, []string{"a", "b"}},
	} {
		synctest.Test(t, func(t *testing.T) {
			relay := new(slowRelay)
			sender := &coalescer{MessageServiceClient: relay, lanes: map[laneName]*lane{}}
			results := make([]string, len(c.sends))
			for i, ids := range c.sends {
				req, patience := &apiv1.SendRequest{To: []string{"b.example"}, Mailbox: fmt.Sprint(ids == "elsewhere")}, time.Minute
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
			if slices.Sort(relay.calls); !slices.Equal(results, c.results) || !slices.Equal(relay.calls, c.calls) || len(sender.lanes) > 0 {
				t.Errorf("%s: got %q from the calls %q, with %d lanes left", name, results, relay.calls, len(sender.lanes))
			}
		})
	}
}
