package cli

import (
	"fmt"
	"io"
	"os"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/xhit/go-str2duration/v2"
)

// maxPayload is the API's limit on a payload or a value.
const maxPayload = 2 << 20

// open opens the file that rest names, or standard input if it is empty or "-".
func (a *app) open(rest []string) (name string, r io.ReadCloser, err error) {
	if len(rest) == 0 || rest[0] == "-" {
		return "standard input", io.NopCloser(a.stdin), nil
	}
	f, err := os.Open(rest[0])
	return rest[0], f, err
}

// read returns all of what open opens, which must fit in one payload.
func (a *app) read(rest []string) (name string, data []byte, err error) {
	name, r, err := a.open(rest)
	if err != nil {
		return "", nil, err
	}
	defer r.Close()
	data, err = io.ReadAll(io.LimitReader(r, maxPayload+1))
	if err == nil && len(data) > maxPayload {
		err = fmt.Errorf("TOO_LARGE: %s is over %s, the limit for one payload or value; split it", name, humanize.IBytes(maxPayload))
	}
	return name, data, err
}

// duration is a flag that takes days too, as the configuration files do.
type duration time.Duration

func (d *duration) Set(s string) error {
	parsed, err := str2duration.ParseDuration(s)
	if err != nil || parsed < 0 {
		return fmt.Errorf("write a duration such as 500ms, 90s, 1h30m or 7d, not %q", s)
	}
	*d = duration(parsed)
	return nil
}

func (d *duration) String() string {
	if *d == 0 {
		return "0" // The one spelling that help does not show as a default.
	}
	return time.Duration(*d).String()
}

func (*duration) Type() string { return "duration" }
