package mail

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/fedrelay/fedrelay/internal/refusal"
	"github.com/fedrelay/fedrelay/queue"
	"github.com/fedrelay/fedrelay/relay/apiv1"
)

// maxParallelSends bounds the stores that one Send syncs at a time.
const maxParallelSends = 16

// Send returns once every message is synced in the queue of every domain.
func (s *Service) Send(_ context.Context, req *apiv1.SendRequest) (*apiv1.SendResponse, error) {
	domains, err := s.recipients(req.GetTo())
	if err != nil {
		return nil, err
	}
	submission, err := submissionOf(req)
	if err != nil {
		return nil, err
	}
	duplicates, errs := make([][]uint32, len(domains)), make([]error, len(domains))
	send := func(i int) error {
		p, err := s.peer(domains[i])
		if err == nil {
			duplicates[i], err = p.Send(submission)
		}
		errs[i] = err
		return err
	}
	var others errgroup.Group
	others.SetLimit(maxParallelSends - 1)
	for i := 1; i < len(domains); i++ {
		others.Go(func() error { return send(i) })
	}
	if errors.Join(send(0), others.Wait()) != nil {
		return nil, refusedBy(domains, errs)
	}
	res := new(apiv1.SendResponse)
	for _, indexes := range duplicates {
		res.Duplicates += uint32(len(indexes))
		res.Accepted += uint32(len(submission.Messages) - len(indexes))
	}
	if req.GetListDuplicates() {
		res.DuplicateIndexes = slices.Compact(slices.Sorted(slices.Values(slices.Concat(duplicates...))))
	}
	return res, nil
}

func (s *Service) recipients(to []string) ([]string, error) {
	if len(to) == 0 {
		return nil, refusal.Errorf(refusal.Invalid, "to is empty; name at least one domain")
	}
	domains := make([]string, len(to))
	for i, name := range to {
		var err error
		if domains[i], err = s.parseDomain(name); err != nil {
			return nil, err
		}
	}
	slices.Sort(domains)
	return slices.Compact(domains), nil
}

// submissionOf packs a request's messages, into one buffer.
func submissionOf(req *apiv1.SendRequest) (s queue.Submission, err error) {
	if err := checkMailbox(req.GetMailbox()); err != nil {
		return s, err
	}
	if s.TTL, err = duration("ttl", req.GetTtl(), 0, time.Millisecond, longest); err != nil {
		return s, err
	}
	if len(req.GetMessages()) == 0 {
		return s, refusal.Errorf(refusal.Invalid, "messages is empty; send at least one")
	}
	const lengthBytes = 8
	size := 0
	for _, m := range req.GetMessages() {
		size += len(m.GetId()) + len(m.GetPayload()) + lengthBytes
	}
	s.Mailbox, s.Messages = req.GetMailbox(), make([]queue.Message, len(req.GetMessages()))
	packed := make([]byte, 0, size)
	for i, m := range req.GetMessages() {
		start := len(packed)
		var refused *refusal.Error
		if packed, refused = queue.AppendMessage(packed, m.GetId(), m.GetHeaders(), m.GetPayload()); refused != nil {
			refused.Text = fmt.Sprintf("message %d: %s", i, refused.Text)
			return s, refused.At(i)
		}
		s.Messages[i] = packed[start:]
	}
	return s, nil
}

// refusedBy makes one refusal of those of several domains. A reason that will
// last goes before one that may pass, as the call as a whole cannot succeed.
func refusedBy(domains []string, errs []error) error {
	var (
		lead    *refusal.Error
		leader  string
		refused []string
	)
	for i, err := range errs {
		if err == nil {
			continue
		}
		e, ok := errors.AsType[*refusal.Error](err)
		if !ok {
			return err
		}
		if refused = append(refused, domains[i]); lead == nil || (lead.Reason.Retryable() && !e.Reason.Retryable()) {
			lead, leader = e, domains[i]
		}
	}
	all := *lead
	if all.Domains = refused; lead.Reason != refusal.UnknownPeer {
		all.Text = leader + ": " + all.Text
	}
	if len(domains) > 1 {
		all.Text += fmt.Sprintf(" (%d of %d domains refused; the others have the messages, and repeating the call is safe)", len(refused), len(domains))
	}
	return &all
}
