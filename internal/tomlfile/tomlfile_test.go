package tomlfile_test

import (
	"testing"

	"github.com/fedrelay/fedrelay/internal/tomlfile"
)

func TestWithChangesOnlyTheNamedKeys(t *testing.T) {
	f, err := tomlfile.Parse("f", []byte("b = [\n  1, # old\n] # why\nt.x = 1\n  \"c\"='z'\n[u]\na = 1\nb = 2\n"))
	if err != nil {
		t.Fatal(err)
	}
	got := string(f.With(map[string]string{"a": "7", "b": "[8]", "c": "9", "d": "10"}))
	if want := "a = 7\nd = 10\nb = [8] # why\nt.x = 1\n  c = 9\n[u]\na = 1\nb = 2\n"; got != want {
		t.Errorf("\n got %q\nwant %q", got, want)
	}
}

// Whatever the text, reading it must not panic, and an edit must leave valid TOML.
func FuzzParse(f *testing.F) {
	for _, seed := range []string{"a = 1\n[b]\nc = {d = 1}\n", "a = [\n", "a = 1\na = 2", "[[x]]\n[[x]]\ny.z = ''", "\xff\xfea\x00"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		file, err := tomlfile.Parse("f", text)
		if file == nil {
			return
		}
		if file.Decode(tomlfile.Fields{"b.c": {Set: func(any) error { return nil }}}); err != nil || file.Err() != nil {
			return
		}
		if _, err := tomlfile.Parse("f", file.With(map[string]string{"a": "2"})); err != nil {
			t.Error(err)
		}
	})
}
