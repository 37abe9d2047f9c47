package main

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/fedrelay/fedrelay/bench/internal/load"
	"github.com/fedrelay/fedrelay/internal/lab"
)

const (
	inFlight = 1000
	// prefetch is how many messages the consumer asks for ahead.
	prefetch = 5000

	outbox, inbox, subject = "OUT", "IN", "mail"
	bucket                 = "records"
)

// pair publishes at the hub, and consumes the copy at the leaf.
type pair struct {
	hub     jetstream.JetStream
	records bool

	arrived chan jetstream.Msg
	failed  chan error
	last    jetstream.Msg // fetched, and not yet acknowledged
}

func newPair(ctx context.Context, l *lab.Lab, from, to *nats.Conn, records bool) (_ *pair, err error) {
	p := &pair{records: records, arrived: make(chan jetstream.Msg, prefetch), failed: make(chan error, 1)}
	p.hub, err = jetstream.New(from, jetstream.WithPublishAsyncMaxPending(inFlight),
		jetstream.WithPublishAsyncErrHandler(func(_ jetstream.JetStream, _ *nats.Msg, err error) { p.fail(err) }))
	if err != nil {
		return nil, err
	}
	leaf, err := jetstream.New(to)
	if err != nil {
		return nil, err
	}
	if err := awaitLink(ctx, to); err != nil {
		return nil, err
	}
	create := createStreams
	if records {
		create = createBuckets
	}
	consumer, err := create(ctx, p.hub, leaf)
	if err != nil {
		return nil, err
	}
	closed := make(chan struct{})
	consuming, err := consumer.Consume(func(m jetstream.Msg) {
		select {
		case p.arrived <- m:
		case <-closed:
		}
	}, jetstream.PullMaxMessages(prefetch))
	if err != nil {
		return nil, err
	}
	l.OnClose(func() error { close(closed); consuming.Stop(); return nil })
	return p, nil
}

// awaitLink returns once the leaf reaches the hub. A stream that is made before
// then would wait for seconds to try its source again.
func awaitLink(ctx context.Context, leaf *nats.Conn) error {
	hub, err := jetstream.NewWithDomain(leaf, hubDomain)
	if err != nil {
		return err
	}
	for {
		if _, err := hub.AccountInfo(ctx); err == nil || ctx.Err() != nil {
			return err
		}
		time.Sleep(10 * time.Millisecond)
	}
}

// createStreams keeps every message, which spares NATS the work of removing
// them, and lets one acknowledgement cover all that came before it.
func createStreams(ctx context.Context, hub, leaf jetstream.JetStream) (jetstream.Consumer, error) {
	if _, err := hub.CreateStream(ctx, jetstream.StreamConfig{Name: outbox, Subjects: []string{subject}}); err != nil {
		return nil, err
	}
	copied, err := leaf.CreateStream(ctx, jetstream.StreamConfig{
		Name: inbox, Sources: []*jetstream.StreamSource{{Name: outbox, Domain: hubDomain}},
	})
	if err != nil {
		return nil, err
	}
	return copied.CreateConsumer(ctx, jetstream.ConsumerConfig{Durable: "bench", AckPolicy: jetstream.AckAllPolicy, MaxAckPending: -1})
}

// createBuckets follows the mirror with an ordered consumer, as a watcher does.
func createBuckets(ctx context.Context, hub, leaf jetstream.JetStream) (jetstream.Consumer, error) {
	if _, err := hub.CreateKeyValue(ctx, jetstream.KeyValueConfig{Bucket: bucket}); err != nil {
		return nil, err
	}
	mirror := jetstream.KeyValueConfig{Bucket: bucket, Mirror: &jetstream.StreamSource{Name: bucket, Domain: hubDomain}}
	if _, err := leaf.CreateKeyValue(ctx, mirror); err != nil {
		return nil, err
	}
	return leaf.OrderedConsumer(ctx, "KV_"+bucket, jetstream.OrderedConsumerConfig{})
}

func (p *pair) fail(err error) {
	select {
	case p.failed <- err:
	default:
	}
}

// Send waits for the acknowledgement of a single message. A batch only joins
// the publishes in flight, so that there is no gap between one and the next.
func (p *pair) Send(ctx context.Context, _ int, batch []load.Message) error {
	if len(batch) == 1 {
		_, err := p.hub.PublishMsg(ctx, p.message(batch[0]))
		return err
	}
	for _, m := range batch {
		if _, err := p.hub.PublishMsgAsync(p.message(m), jetstream.WithStallWait(time.Minute)); err != nil || ctx.Err() != nil {
			return errors.Join(err, ctx.Err())
		}
	}
	return nil
}

// message writes a put as the publish that it is, since the key-value client
// would wait for each.
func (p *pair) message(m load.Message) *nats.Msg {
	if p.records {
		return &nats.Msg{Subject: "$KV." + bucket + "." + m.ID, Data: m.Payload}
	}
	return &nats.Msg{Subject: subject, Data: m.Payload, Header: nats.Header{jetstream.MsgIDHeader: {m.ID}}}
}

func (p *pair) Fetch(ctx context.Context) ([][]byte, error) {
	if p.last != nil && !p.records {
		if err := p.last.Ack(); err != nil {
			return nil, err
		}
	}
	p.last = nil
	select {
	case p.last = <-p.arrived:
	case err := <-p.failed:
		return nil, err
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-time.After(load.Poll):
		return nil, nil
	}
	payloads := [][]byte{p.last.Data()}
	for range len(p.arrived) {
		p.last = <-p.arrived
		payloads = append(payloads, p.last.Data())
	}
	return payloads, nil
}
