package layers

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

// The docs offer tests as evidence, so a name must not outlive its test.
func TestEveryTestThatTheDocsNameExists(t *testing.T) {
	root := os.DirFS(filepath.Join("..", ".."))
	var code, docs strings.Builder
	err := fs.WalkDir(root, ".", func(path string, _ fs.DirEntry, err error) error {
		var into *strings.Builder
		switch {
		case err != nil:
			return err
		case strings.HasSuffix(path, "_test.go"):
			into = &code
		case strings.HasSuffix(path, ".md"):
			into = &docs
		default:
			return nil
		}
		text, err := fs.ReadFile(root, path)
		into.Write(text)
		return err
	})
	named := regexp.MustCompile("`((?:Test|Fuzz|Benchmark)[A-Z][A-Za-z0-9]*)`").FindAllStringSubmatch(docs.String(), -1)
	if err != nil || len(named) == 0 {
		t.Fatalf("found %d names: %v", len(named), err)
	}
	for _, match := range named {
		if !strings.Contains(code.String(), "\nfunc "+match[1]+"(") {
			t.Errorf("the docs name %s, and there is no such test", match[1])
		}
	}
}
