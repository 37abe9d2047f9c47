package cli

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"time"

	"github.com/dustin/go-humanize"
	"google.golang.org/protobuf/proto"

	"github.com/fedrelay/fedrelay/internal/refusal"
	"github.com/fedrelay/fedrelay/relay/apiv1"
	"github.com/fedrelay/fedrelay/relay/client"
)

// A call takes whatever has been read while the last one was under way, up to
// these. So a file goes in large batches, and a slow pipe line by line.
const (
	batchLines = 5000
	batchBytes = 2 << 20

	readBytes = 256 << 10
	readAhead = 8 // reads
)

// block is some whole lines, or the error that ended the input.
type block struct {
	text []byte
	err  error
}

// readBlocks closes the channel at the end of r. Nothing can interrupt a read
// of standard input, so its goroutine is not waited for.
func readBlocks(ctx context.Context, r io.Reader) <-chan block {
	scanner := bufio.NewScanner(r)
	scanner.Buffer(make([]byte, readBytes), maxPayload+1)
	scanner.Split(func(data []byte, atEOF bool) (int, []byte, error) {
		if n := bytes.LastIndexByte(data, '\n') + 1; n > 0 {
			return n, data[:n], nil
		}
		if atEOF && len(data) > 0 && scanner.Err() == nil { // What an error cut short is not a line.
			return len(data), data, nil
		}
		return 0, nil, nil
	})
	blocks := make(chan block, readAhead)
	emit := func(b block) {
		select {
		case blocks <- b:
		case <-ctx.Done():
		}
	}
	go func() {
		defer close(blocks)
		for ctx.Err() == nil && scanner.Scan() {
			emit(block{text: bytes.Clone(scanner.Bytes())})
		}
		switch err := scanner.Err(); {
		case errors.Is(err, bufio.ErrTooLong):
			emit(block{err: fmt.Errorf("TOO_LARGE: it is over %s, the limit for one payload; split it", humanize.IBytes(maxPayload))})
		case err != nil:
			emit(block{err: err})
		}
	}()
	return blocks
}

// lineSender has one call under way at a time, which keeps the lines in order.
type lineSender struct {
	*sender
	sent      int              // lines that the relay has
	batch     []*apiv1.Message // the lines after those
	batchSize int
}

func (s *sender) sendLines(ctx context.Context, file []string) error {
	name, r, err := s.app.open(file)
	if err != nil {
		return err
	}
	defer r.Close()
	ctx, stop := untilSignal(ctx)
	defer stop()

	l := &lineSender{sender: s}
	switch err := l.run(ctx, readBlocks(ctx, r)); {
	case err != nil && l.sent == 0 && !inDoubt(err):
		return fmt.Errorf("%s, line 1: %w", name, err)
	case err != nil:
		return fmt.Errorf("%s, line %d: %w\nany lines before it were sent; to send only what is missing, run this again with --id %s",
			name, l.sent+1, err, s.id)
	}
	return s.report("sent %s with the id %s: %d accepted, %s\n",
		plural(l.sent, "line"), escape(s.id), s.accepted, plural(s.duplicates, "duplicate"))
}

func (l *lineSender) run(ctx context.Context, blocks <-chan block) error {
	for {
		if len(blocks) == 0 {
			if err := l.flush(ctx); err != nil {
				return err
			}
		}
		var b block
		more := false
		select {
		case b, more = <-blocks:
		case <-ctx.Done():
		}
		switch {
		case ctx.Err() != nil:
			return errors.New("interrupted")
		case !more || b.err != nil:
			if err := l.flush(ctx); err != nil {
				return err
			}
			return b.err
		}
		for line := range bytes.Lines(b.text) {
			if err := l.add(ctx, bytes.TrimSuffix(line, []byte("\n"))); err != nil {
				return err
			}
		}
	}
}

func (l *lineSender) add(ctx context.Context, line []byte) error {
	m := &apiv1.Message{Id: l.id + "-" + strconv.Itoa(l.sent+len(l.batch)+1), Payload: line, Headers: l.headers}
	l.batch, l.batchSize = append(l.batch, m), l.batchSize+proto.Size(m)
	if len(l.batch) < batchLines && l.batchSize < batchBytes {
		return nil
	}
	return l.flush(ctx)
}

// flush sends the batch. A refusal is of a whole call, so it narrows the call
// until the first line of it is the one at fault, and all before it are sent.
func (l *lineSender) flush(ctx context.Context) error {
	n, progress := len(l.batch), time.Now()
	for len(l.batch) > 0 {
		err := l.submit(ctx, l.batch[:n])
		reason, index := reasonOf(err), int(client.Detail(err).GetIndex())
		switch {
		case err == nil:
			l.sent, l.batch = l.sent+n, l.batch[n:]
			n, progress = min(2*n, len(l.batch)), time.Now()
		case 0 < index && index < n:
			n = index
		case n > 1 && (reason == refusal.QueueFull || reason == refusal.TooLarge):
			n /= 2
		case reason != refusal.QueueFull || time.Since(progress) >= l.patience || !pause(ctx):
			return err
		}
	}
	l.batch, l.batchSize = nil, 0
	return nil
}
