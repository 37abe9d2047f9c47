// Package tomlfile reads a TOML file key by key, and remembers where each key
// stands, so that any later objection to it can name its line.
package tomlfile

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Field takes the value of one key, as go-toml decodes it: a string, an int64,
// a bool, a []any and so on.
type Field func(value any) error

// Fields maps dotted keys, such as queue.ttl, to what takes their values.
type Fields map[string]Field

// File is a parsed file.
type File struct {
	path   string
	text   []byte
	root   map[string]any
	places map[string]place
}

// place is where a key is written; start and end enclose key and value.
type place struct{ line, start, end int }

// Parse parses text. Errors call it path.
func Parse(path string, text []byte) (*File, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w; save it as UTF-8", path, err)
	}
	f := &File{path: path, text: text, places: map[string]place{}}
	if err := toml.Unmarshal(text, &f.root); err != nil {
		return nil, f.syntaxError(err)
	}
	f.findKeys()
	return f, nil
}

// syntaxError quotes no more of the line than its key: a file given by mistake
// may hold a secret.
func (f *File) syntaxError(err error) error {
	syntax, ok := errors.AsType[*toml.DecodeError](err)
	if !ok {
		return fmt.Errorf("%s: %w", f.path, err)
	}
	line, _ := syntax.Position()
	where := fmt.Sprintf("%s:%d", f.path, line)
	if key, _, ok := bytes.Cut(bytes.Split(f.text, []byte("\n"))[line-1], []byte(" =")); ok {
		where += ": " + spell(string(bytes.TrimSpace(key)))
	}
	return fmt.Errorf(`%s: %s; write each key once, as key = value, with text, sizes and durations in "straight quotes"`,
		where, strings.TrimPrefix(syntax.Error(), "toml: "))
}

func (f *File) findKeys() {
	var p unstable.Parser
	p.Reset(f.text)
	table, line, counted := "", 1, 0
	for p.NextExpression() {
		node, key := p.Expression(), ""
		if node.Kind == unstable.KeyValue {
			key = table
		}
		for parts := node.Key(); parts.Next(); {
			offset := int(parts.Node().Raw.Offset)
			line, counted = line+bytes.Count(f.text[counted:offset], []byte("\n")), offset
			key = join(key, string(parts.Node().Data))
			if _, seen := f.places[key]; !seen {
				f.places[key] = place{line, int(node.Raw.Offset), int(node.Raw.Offset + node.Raw.Length)}
			}
		}
		if node.Kind != unstable.KeyValue {
			table = key
		}
	}
}

// Decode gives each value to its field, and reports every bad value and every
// key that has no field.
func (f *File) Decode(fields Fields) error { return f.decode("", f.root, fields, true) }

// Pick is like Decode, but passes over keys that have no field.
func (f *File) Pick(fields Fields) error { return f.decode("", f.root, fields, false) }

func (f *File) decode(prefix string, table map[string]any, fields Fields, strict bool) error {
	names := slices.SortedFunc(maps.Keys(table), func(a, b string) int {
		return cmp.Or(cmp.Compare(f.line(join(prefix, a)), f.line(join(prefix, b))), cmp.Compare(a, b))
	})
	var errs []error
	for _, name := range names {
		key := join(prefix, name)
		inner, isTable := table[name].(map[string]any)
		switch field, hasKeys := fields[key], len(fields.under(key)) > 0; {
		case field != nil:
			if err := field(table[name]); err != nil {
				errs = append(errs, f.Errorf(key, "%w", err))
			}
		case hasKeys && isTable:
			errs = append(errs, f.decode(key, inner, fields, strict))
		case hasKeys:
			errs = append(errs, f.Errorf(key, "must be a table; write [%s] and its keys below that", key))
		case strict:
			errs = append(errs, f.Errorf(key, "unknown key; %s", fields.hint(prefix, name)))
		}
	}
	return errors.Join(errs...)
}

// Has reports whether the file sets a key that is outside any inline table.
func (f *File) Has(key string) bool {
	_, ok := f.places[key]
	return ok
}

// Errorf returns an error that names the file, the key and its line.
func (f *File) Errorf(key, format string, args ...any) error {
	where := f.path
	if line := f.line(key); line > 0 {
		where += ":" + strconv.Itoa(line)
	}
	return fmt.Errorf("%s: %s: %w", where, key, fmt.Errorf(format, args...))
}

// line falls back on the enclosing table, and is 0 if there is none.
func (f *File) line(key string) int {
	for {
		dot := strings.LastIndexByte(key, '.')
		if at, ok := f.places[key]; ok || dot < 0 {
			return at.line
		}
		key = key[:dot]
	}
}

// With returns the text with top-level keys set to values, which are spelled
// in TOML. All else stays as it was, comments included.
func (f *File) With(values map[string]string) []byte {
	// From the end backwards, so that the places still to come stay true. A
	// new key has the zero place, and so comes last and goes to the top.
	keys := slices.SortedFunc(maps.Keys(values), func(a, b string) int {
		return cmp.Or(cmp.Compare(f.places[b].end, f.places[a].end), cmp.Compare(b, a))
	})
	text := slices.Clone(f.text)
	for _, key := range keys {
		assignment := key + " = " + values[key]
		if !f.Has(key) {
			assignment += "\n"
		}
		text = slices.Replace(text, f.places[key].start, f.places[key].end, []byte(assignment)...)
	}
	return text
}

// under lists the names that may stand directly in a table.
func (fields Fields) under(table string) []string {
	if table != "" {
		table += "."
	}
	var names []string
	for key := range fields {
		if rest, ok := strings.CutPrefix(key, table); ok {
			name, _, _ := strings.Cut(rest, ".")
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (fields Fields) hint(table, name string) string {
	if table != "" && fields[name] != nil {
		return "move it above the first [table]"
	}
	return "the keys here are " + strings.Join(fields.under(table), ", ")
}

// join quotes a name that is not bare, so that "a.b" is not mistaken for b in [a].
func join(table, name string) string {
	if table == "" {
		return spell(name)
	}
	return table + "." + spell(name)
}

func spell(name string) string {
	if name == "" || strings.Trim(strings.ToLower(name), "abcdefghijklmnopqrstuvwxyz0123456789_-") != "" {
		return strconv.Quote(name)
	}
	return name
}
