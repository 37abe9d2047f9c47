// Package tomlfile reads a TOML file key by key, and remembers where each key
// stands, so that any later objection to it can name its line.
package tomlfile

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"
)

// maxObjections bounds what is said of one file.
const maxObjections = 100

// Field is where the value of one key goes.
type Field struct {
	// Set takes a value as go-toml decodes it: a string, an int64, a bool, a
	// []any and so on. It may join several errors.
	Set func(value any) error
	// Spell returns the value that the field holds, in TOML.
	Spell func() string
}

// Fields maps dotted keys, such as queue.ttl, to their fields.
type Fields map[string]Field

// File is a parsed file, and the objections to it so far.
type File struct {
	path       string
	text       []byte
	root       map[string]any
	places     map[string]place
	objections []objection
}

// place is where a key is written; start and end enclose key and value.
type place struct{ line, start, end int }

// objection is an error in the value of key, or in the syntax of a line.
type objection struct {
	key  string
	line int
	err  error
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

// Decode gives each value to its field, and objects to every bad value and
// every key that has no field.
func (f *File) Decode(fields Fields) { f.decode("", f.root, fields, true) }

// Pick is like Decode, but passes over keys that have no field.
func (f *File) Pick(fields Fields) { f.decode("", f.root, fields, false) }

func (f *File) decode(prefix string, table map[string]any, fields Fields, strict bool) {
	for _, name := range slices.Sorted(maps.Keys(table)) {
		key := join(prefix, name)
		inner, isTable := table[name].(map[string]any)
		field, known := fields[key]
		switch hasKeys := !known && len(fields.under(key)) > 0; {
		case !f.Sound(key):
		case known:
			for _, err := range split(field.Set(table[name])) {
				f.Objectf(key, "%w", err)
			}
		case hasKeys && isTable:
			f.decode(key, inner, fields, strict)
		case hasKeys:
			f.Objectf(key, "must be a table; write [%s] and its keys below that", key)
		case strict:
			f.Objectf(key, "unknown key; %s", fields.hint(prefix, name))
		}
	}
}

func split(err error) []error {
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		return joined.Unwrap()
	} else if err != nil {
		return []error{err}
	}
	return nil
}

// Has reports whether the file sets a key.
func (f *File) Has(key string) bool {
	table := f.root
	for name := range strings.SplitSeq(key, ".") {
		value, ok := table[name]
		if !ok {
			return false
		}
		table, _ = value.(map[string]any)
	}
	return true
}

// Sound reports whether there is no objection to any of the keys. A check that
// asks first does not complain of what only follows from an earlier error.
func (f *File) Sound(keys ...string) bool {
	return !slices.ContainsFunc(f.objections, func(o objection) bool { return slices.Contains(keys, o.key) })
}

// Objectf records an error that names the file, the key and its line.
func (f *File) Objectf(key, format string, args ...any) {
	if len(f.objections) < maxObjections {
		f.objections = append(f.objections, objection{key, f.line(key), fmt.Errorf("%s: %s: %w", f.Where(key), key, fmt.Errorf(format, args...))})
	}
}

// Err joins the objections in the order of their lines. What is missing has no
// line, and comes last.
func (f *File) Err() error {
	var errs []error
	for _, o := range slices.SortedStableFunc(slices.Values(f.objections), func(a, b objection) int {
		return cmp.Compare(cmp.Or(a.line, math.MaxInt), cmp.Or(b.line, math.MaxInt))
	}) {
		errs = append(errs, o.err)
	}
	if len(errs) >= maxObjections {
		errs = append(errs, fmt.Errorf("%s: there may be more errors; check that it is the right file", f.path))
	}
	return errors.Join(errs...)
}

// Where returns the file's path and, if it has one, the line of a key.
func (f *File) Where(key string) string {
	if line := f.line(key); line > 0 {
		return f.path + ":" + strconv.Itoa(line)
	}
	return f.path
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
	if table != "" && fields[name].Set != nil {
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

// List spells texts as a TOML array.
func List(texts []string) string {
	quoted := make([]string, len(texts))
	for i, text := range texts {
		quoted[i] = strconv.Quote(text)
	}
	return "[" + strings.Join(quoted, ", ") + "]"
}
