package cli

import (
	"context"
	"math"
	"os"
	"strings"
	"time"
	"unicode/utf8"

	"golang.org/x/term"
)

const clearScreen = "\x1b[H\x1b[2J"

// watch prints what look returns, at intervals and until a signal. A terminal
// is redrawn, and anything else is appended to.
func (a *app) watch(ctx context.Context, s *session, interval time.Duration, look func(context.Context) (object, string, error)) error {
	ctx, stop := untilSignal(ctx)
	defer stop()
	s.patience = math.MaxInt64
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for ctx.Err() == nil {
		result, text, err := look(ctx)
		if err == nil {
			err = a.print(result, "%s", a.frame(a.host.Now().Format(time.RFC3339)+"  "+text))
		}
		if err != nil && ctx.Err() == nil {
			return err
		}
		select {
		case <-ctx.Done():
		case <-ticker.C:
		}
	}
	return nil
}

func (a *app) frame(text string) string {
	if f, ok := a.stdout.(*os.File); ok {
		if width, height, err := term.GetSize(int(f.Fd())); err == nil && width > 0 {
			return clearScreen + crop(text, width, height-1)
		}
	}
	return text + "\n"
}

// crop returns the first lines of text, as many as fit once they have wrapped.
func crop(text string, width, height int) string {
	end := 0
	for line := range strings.Lines(text) {
		if height -= max(1, (utf8.RuneCountInString(line)-1+width-1)/width); height < 0 {
			break
		}
		end += len(line)
	}
	return text[:end]
}
