// Package demo takes three real relays through an outage, a deletion and a
// restore. Each result that it prints is read back from them, and checked.
package demo

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"
)

// stepTimeout is far more than a step needs, even on a loaded machine.
const stepTimeout = 30 * time.Second

type demo struct {
	out     io.Writer
	a, b, c *member
	sent    int // messages from a to each of the others
	backup  bytes.Buffer
}

// step is one scene. Each starts from where the one before ended.
type step struct {
	title string
	run   func(context.Context) error
}

// Run runs the demo, and fails if the relays do anything that they should not.
// With keep, it leaves them running until ctx ends.
func Run(ctx context.Context, out io.Writer, keep bool) (err error) {
	root, err := os.MkdirTemp("", "fedrelay-demo-")
	if err != nil {
		return err
	}
	newMember := func(name string) *member { return &member{domain: name + ".example", dir: filepath.Join(root, name)} }
	d := &demo{out: out, a: newMember("a"), b: newMember("b"), c: newMember("c")}
	defer func() { err = errors.Join(err, d.a.stop(), d.b.stop(), d.c.stop(), os.RemoveAll(root)) }()

	for i, s := range d.steps() {
		fmt.Fprintf(out, "%d. %s\n", i+1, s.title)
		stepCtx, cancel := context.WithTimeout(ctx, stepTimeout)
		err := s.run(stepCtx)
		cancel()
		if err != nil {
			return fmt.Errorf("the demo failed at step %d: %w", i+1, err)
		}
		fmt.Fprintln(out)
	}
	fmt.Fprintln(out, "Every message arrived once and in order, and the deleted record stayed deleted.")
	if keep {
		d.suggest()
		<-ctx.Done()
	}
	return nil
}

func (d *demo) members() []*member { return []*member{d.a, d.b, d.c} }

func (d *demo) sayf(format string, args ...any) { fmt.Fprintf(d.out, "   "+format+"\n", args...) }

func (d *demo) suggest() {
	// Under "go run" there is no fedrelay on the PATH.
	program, err := os.Executable()
	if err != nil {
		program = "fedrelay"
	}
	fmt.Fprintf(d.out, `
The relays are still running. Try these in another terminal:

  fedrelay=%[1]q
  $fedrelay --dir %[2]q status
  echo hello | $fedrelay --dir %[2]q send b.example inbox
  $fedrelay --dir %[3]q fetch inbox
  echo Grace | $fedrelay --dir %[2]q put profiles grace
  $fedrelay --dir %[3]q changes profiles

Ctrl-C stops them and removes their files.
`, program, d.a.dir, d.b.dir)
}

// until repeats check until it passes. If ctx ends first, it returns the last objection.
func until(ctx context.Context, check func() error) error {
	for {
		err := check()
		if err == nil {
			return nil
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("%w (%w)", err, context.Cause(ctx))
		case <-time.After(20 * time.Millisecond):
		}
	}
}
