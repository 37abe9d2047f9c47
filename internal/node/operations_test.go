package node

import (
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/fedrelay/fedrelay/config"
)

func TestOperationsAreForgottenByAgeAndByNumber(t *testing.T) {
	m := newMachine(t)
	m.must(Init(m.host, "/relay", InitOptions{Domain: "a.example"}))
	cfg, err := config.LoadSettings(m.host, "/relay")
	m.must(err)
	s, err := openStorage(m.host, cfg, slog.New(slog.DiscardHandler), nil)
	m.must(err)
	defer func() { m.must(s.close()) }()
	now := time.Now()
	want := func(id, want string) {
		t.Helper()
		if got, err := s.local.Operation(id, now); string(got) != want || err != nil {
			t.Errorf("%s: got %q, %v; want %q", id, got, err, want)
		}
	}
	m.must(s.local.SaveOperation("x", now, []byte("first")))
	now = now.Add(7*24*time.Hour - time.Second)
	want("x", "first")
	now = now.Add(time.Second)
	want("x", "")

	m.must(s.local.SaveOperation("x", now, []byte("second")))
	for i := range 10_000 {
		if i == 9_999 {
			want("x", "second")
		}
		m.must(s.local.SaveOperation(fmt.Sprint(i), now, []byte("later")))
	}
	want("x", "")
	want("0", "later")
}
