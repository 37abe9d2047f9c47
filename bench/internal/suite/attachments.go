package suite

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	mathrand "math/rand/v2"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/fedrelay/fedrelay/bench/internal/load"
	"github.com/fedrelay/fedrelay/bench/internal/report"
	"github.com/fedrelay/fedrelay/internal/lab"
	"github.com/fedrelay/fedrelay/relay/apiv1"
	"github.com/fedrelay/fedrelay/relay/client"
)

var (
	transferSpeed = report.Metric{Name: "speed over the link", Unit: "MiB/s"}
	uploadSpeed   = report.Metric{Name: "speed of the upload", Unit: "MiB/s"}
	downloadSpeed = report.Metric{Name: "speed of the download", Unit: "MiB/s"}
)

const (
	besideOne, withoutOne = "beside an attachment", "without one"
	attachmentMailbox     = "attachment"
)

func attachmentScenarios() []scenario {
	return []scenario{
		oneAttachment("attachment", "An attachment of 1 GiB", 1<<30, nil),
		oneAttachment("attachment-far", "An attachment of 256 MiB, over a round trip of 100 ms", 256<<20, &lab.Conditions{Delay: 50 * time.Millisecond}),
		{
			name: "attachment-slow", title: "Messages beside an attachment, on a link of 10 Mbit/s",
			trials: always(trial{besideOne, onSlowLink(true)}, trial{withoutOne, onSlowLink(false)}),
			goals:  limits(besideOne, latencyP99, 200, 100),
		},
	}
}

// oneAttachment holds fedrelay against a bare QUIC stream of as many bytes. With no
// conditions given it takes those of the flags.
func oneAttachment(name, title string, size int, c *lab.Conditions) scenario {
	relays := func(ctx context.Context, r *run) error {
		f, err := r.startWarm(ctx, c)
		if err != nil {
			return err
		}
		return r.passAttachment(ctx, f, int64(r.count(size)))
	}
	bare := func(ctx context.Context, r *run) error {
		p, err := newBarePair(ctx, r.lab, r.impairment(c), 0)
		if err != nil {
			return err
		}
		size := int64(r.count(size))
		return r.timeBytes(transferSpeed, size, func() error { return p.pour(ctx, size) })
	}
	return scenario{
		name: name, title: title, trials: always(trial{fedrelay, relays}, trial{bareStream, bare}),
		goals: []report.Goal{
			atLeast(report.Must, fedrelay, transferSpeed, 0.5, bareStream), atLeast(report.Aim, fedrelay, transferSpeed, 0.8, bareStream),
			atMost(report.Must, fedrelay, peakMemory, 128, ""),
		},
	}
}

func (r *run) startWarm(ctx context.Context, c *lab.Conditions) (federation, error) {
	f, err := r.newFederation(c)
	if err == nil {
		err = f.start(ctx)
	}
	if err == nil {
		err = warmUp(ctx, f.messages(), bulk().Size)
	}
	return f, err
}

func (r *run) timeBytes(speed report.Metric, size int64, work func() error) error {
	start := time.Now()
	if err := work(); err != nil {
		return err
	}
	r.announce(speed, mebibytes(size)/time.Since(start).Seconds())
	return nil
}

// passAttachment times the link from the Send until the message has been fetched.
func (r *run) passAttachment(ctx context.Context, f federation, size int64) error {
	var sent client.Attachment
	var got *apiv1.Delivery
	err := r.timeBytes(uploadSpeed, size, func() (err error) {
		sent, err = f.upload(ctx, size)
		return err
	})
	if err != nil {
		return err
	}
	err = r.profile(ctx, "transfer", f.ends().relays(), func() error {
		return r.timeBytes(transferSpeed, size, func() (err error) {
			if err = f.sendAttachment(ctx, sent); err == nil {
				got, err = f.awaitAttachment(ctx)
			}
			return err
		})
	})
	if err != nil {
		return err
	}
	if err := r.timeBytes(downloadSpeed, size, func() error { return f.download(ctx, got, sent) }); err != nil {
		return err
	}
	usage, err := usageOf(f.processes()...)
	r.recordUsage(peakMemory, mebibytes(usage.PeakRSS))
	return err
}

func (f federation) upload(ctx context.Context, size int64) (client.Attachment, error) {
	var seed [32]byte
	copy(seed[:], rand.Text())
	return f.a.Client.Upload(ctx, mathrand.NewChaCha8(seed), size)
}

func (f federation) sendAttachment(ctx context.Context, a client.Attachment) error {
	_, err := f.a.Client.Send(ctx, &apiv1.SendRequest{
		To: []string{f.b.Domain}, Mailbox: attachmentMailbox, Messages: []*apiv1.Message{{Id: rand.Text(), Attachments: []string{a.ID}}},
	})
	return err
}

// awaitAttachment returns its message. It waits for as long as bytes arrive.
func (f federation) awaitAttachment(ctx context.Context) (*apiv1.Delivery, error) {
	for arrived := uint64(0); ; {
		res, err := f.b.Client.Fetch(ctx, &apiv1.FetchRequest{Mailbox: attachmentMailbox, Wait: durationpb.New(callTimeout / 2)})
		if err != nil {
			return nil, err
		} else if len(res.GetDeliveries()) > 0 {
			return res.GetDeliveries()[0], nil
		}
		before := arrived
		if arrived, err = f.attachmentBytes(ctx); err != nil || arrived == before {
			return nil, errors.Join(err, fmt.Errorf("the attachment has stopped after %d bytes", arrived))
		}
	}
}

func (f federation) attachmentBytes(ctx context.Context) (uint64, error) {
	status, err := f.b.Client.Status(ctx, &apiv1.StatusRequest{})
	if err != nil {
		return 0, err
	}
	return status.GetPeers()[0].GetAttachmentBytesReceived(), nil
}

func (f federation) download(ctx context.Context, d *apiv1.Delivery, sent client.Attachment) error {
	got, err := f.b.Client.Download(ctx, d.GetMessage().GetAttachments()[0])
	if err != nil {
		return err
	}
	defer func() { _ = got.Close() }()
	if got.SHA256 != sent.SHA256 { // Reading holds the bytes against it.
		return errors.New("another attachment arrived than was sent")
	}
	_, err = io.Copy(io.Discard, got)
	return err
}

// pour passes so many bytes through the stream, and ends it.
func (p *barePair) pour(ctx context.Context, size int64) error {
	const blockBytes = 1 << 20
	g, ctx := errgroup.WithContext(ctx)
	defer context.AfterFunc(ctx, func() { p.out.CancelWrite(0) })()
	g.Go(func() (err error) {
		for block, left := make([]byte, blockBytes), size; left > 0 && err == nil; left -= blockBytes {
			_, err = p.out.Write(block[:min(left, blockBytes)])
		}
		return errors.Join(err, p.out.Close())
	})
	g.Go(func() error {
		in, err := p.receiver.AcceptUniStream(ctx)
		for block, left := make([]byte, blockBytes), size; left > 0 && err == nil; left -= blockBytes {
			_, err = io.ReadFull(in, block[:min(left, blockBytes)])
		}
		return err
	})
	return g.Wait()
}

// onSlowLink times small messages over a link whose queue holds half a second.
func onSlowLink(attached bool) func(context.Context, *run) error {
	const perSecond, outlasting = 1_250_000, 32 << 20
	w := load.Workload{Size: 256, Batch: 1, Producers: 4, Rate: 20, Duration: 10 * time.Second}
	return func(ctx context.Context, r *run) error {
		f, err := r.startWarm(ctx, &lab.Conditions{Delay: 20 * time.Millisecond, BytesPerSecond: perSecond})
		if err != nil {
			return err
		}
		if attached {
			a, err := f.upload(ctx, int64(r.count(outlasting)))
			if err == nil {
				err = f.sendAttachment(ctx, a)
			}
			if err != nil {
				return err
			}
		}
		start := time.Now()
		if _, err := r.stream(ctx, f.messages(), w); err != nil || !attached {
			return err
		}
		arrived, err := f.attachmentBytes(ctx)
		r.record(transferSpeed, mebibytes(int64(arrived))/time.Since(start).Seconds())
		return err
	}
}
