package demo

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/fedrelay/fedrelay/internal/host"
	"github.com/fedrelay/fedrelay/internal/node"
	"github.com/fedrelay/fedrelay/internal/refusal"
	"github.com/fedrelay/fedrelay/relay/apiv1"
	"github.com/fedrelay/fedrelay/relay/client"
)

func (d *demo) backUp(ctx context.Context, m *member) error {
	stream, err := m.relay.Client().Backup(ctx, &apiv1.BackupRequest{})
	if err != nil {
		return err
	}
	defer func() { _ = stream.Close() }()
	for {
		res, err := stream.Receive()
		if errors.Is(err, io.EOF) {
			d.sayf("%s takes a backup: %d bytes", m.domain, d.backup.Len())
			return nil
		} else if err != nil {
			return err
		}
		d.backup.Write(res.GetData())
	}
}

// restore takes the hard case: the ledger is gone too, so only the other
// members know of the deletion.
func (d *demo) restore(ctx context.Context) error {
	m, h, log := d.b, host.System(), slog.New(slog.DiscardHandler)
	source := node.Source{Open: func(string) (io.Reader, error) { return bytes.NewReader(d.backup.Bytes()), nil }}
	contents, err := node.Verify(ctx, h, m.dir, source, m.dir+".drill", log)
	if err != nil {
		return err
	}
	if contents.Records != 1 || contents.Tombstones != 0 {
		return fmt.Errorf("the backup is not from before the deletion: %+v", contents)
	}
	d.sayf("the backup holds %d live record and %d tombstones", contents.Records, contents.Tombstones)

	if err := errors.Join(m.stop(), os.RemoveAll(filepath.Join(m.dir, "data")), os.RemoveAll(filepath.Join(m.dir, "ledger"))); err != nil {
		return err
	}
	if _, err := node.Restore(ctx, h, m.dir, source, false, log); err != nil {
		return err
	}
	if err := m.start(); err != nil {
		return err
	}
	// From its first moment it may refuse, but it may never show the record.
	var shown *apiv1.Record
	err = until(ctx, func() (err error) {
		if shown, err = m.get(ctx); client.Reason(err) == string(refusal.Recovering) {
			return err
		}
		return nil
	})
	if err != nil || shown != nil {
		return errors.Join(err, fmt.Errorf("%s does not recover, and shows %q", m.domain, shown.GetValue()))
	}
	d.sayf("%s recovers from the other members, and only then serves", m.domain)
	return d.showGoneEverywhere(ctx)
}
