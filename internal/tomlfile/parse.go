package tomlfile

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Parse parses text. Errors call it path. If they are confined to lines of
// their own, the file is returned too, so that its other keys can be checked.
// It then holds those errors as objections, and is good for nothing else.
func Parse(path string, text []byte) (*File, error) {
	text, err := toUTF8(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w; save it as UTF-8", path, err)
	}
	if bytes.ContainsRune(text, '\r') && !bytes.ContainsRune(text, '\n') {
		return nil, fmt.Errorf("%s: its lines end in CR alone; save it with LF or CRLF", path)
	}
	f := &File{path: path, text: text, places: map[string]place{}}
	for {
		f.root = nil
		err := toml.Unmarshal(f.text, &f.root)
		if err == nil {
			break
		}
		if !f.stepOver(err) {
			return nil, f.Err()
		}
	}
	f.findKeys()
	for i, o := range f.objections {
		for key, at := range f.places {
			if at.line == o.line && len(key) > len(f.objections[i].key) {
				f.objections[i].key = key
			}
		}
	}
	return f, f.Err()
}

// ParseAny is Parse for a text that may be a JSON object instead.
func ParseAny(path string, text []byte) (*File, error) {
	decoded, err := toUTF8(text)
	if err != nil || !bytes.HasPrefix(bytes.TrimSpace(decoded), []byte("{")) {
		return Parse(path, text)
	}
	f := &File{path: path}
	if err := json.Unmarshal(decoded, &f.root); err != nil {
		return nil, fmt.Errorf("%s: is not valid JSON (%w); copy it again, whole and unchanged", path, err)
	}
	return f, nil
}

func toUTF8(text []byte) ([]byte, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), text)
	return text, err
}

// stepOver objects to a syntax error, and reports whether it could take that
// out of the text. go-toml itself stops at the first.
func (f *File) stepOver(err error) bool {
	syntax, ok := errors.AsType[*toml.DecodeError](err)
	if !ok {
		f.objections = append(f.objections, objection{err: fmt.Errorf("%s: %w", f.path, err)})
		return false
	}
	number, _ := syntax.Position()
	lines := bytes.Split(f.text, []byte("\n"))
	line := lines[number-1]
	key, _, assigns := bytes.Cut(line, []byte("="))
	if slices.ContainsFunc(f.objections, func(o objection) bool { return o.line == number }) {
		lines[number-1] = nil // It is the key that is at fault, and not its value.
	} else {
		f.objections = append(f.objections, objection{line: number, err: f.syntaxError(syntax, number, line)})
		lines[number-1] = append(slices.Clip(key), "= 0"...)
	}
	var before map[string]any
	alone := assigns && bytes.Count(line, []byte("[")) == bytes.Count(line, []byte("]")) &&
		toml.Unmarshal(bytes.Join(append(lines[:number-1:number-1], nil), []byte("\n")), &before) == nil
	f.text = bytes.Join(lines, []byte("\n"))
	return alone && len(f.objections) < maxObjections
}

// syntaxError quotes no more of the line than its key: a file given by mistake
// may hold a secret.
func (f *File) syntaxError(syntax *toml.DecodeError, number int, line []byte) error {
	where := fmt.Sprintf("%s:%d", f.path, number)
	if key, _, ok := bytes.Cut(line, []byte(" =")); ok {
		where += ": " + spell(string(bytes.TrimSpace(key)))
	}
	// go-toml would name its first byte, as a letter that is nowhere to be seen.
	if _, column := syntax.Position(); bytes.HasPrefix(line[min(column-1, len(line)):], []byte("\u00a0")) {
		return fmt.Errorf("%s: has a no-break space, as text from a chat or a web page may; type a plain space there", where)
	}
	return fmt.Errorf(`%s: %s; write each key once, as key = value, with text, sizes and durations in "straight quotes"`,
		where, strings.TrimPrefix(syntax.Error(), "toml: "))
}
