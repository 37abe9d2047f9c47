// Package page is the status page. Its files hold nothing about any relay, so
// anyone may load them; the page asks for a token, and calls Status with that.
package page

import (
	"embed"
	"io/fs"
	"net/http"
	"path"
)

//go:embed files
var files embed.FS

// policy lets the page load its own files and call its own relay, and nothing
// else. Under Trusted Types the browser refuses to parse any string as markup,
// so a peer's text stays text even if the script should one day be careless.
const policy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

// Mount serves the page at /, and its parts under /files/.
func Mount(mux *http.ServeMux) {
	mux.HandleFunc("GET /{$}", func(w http.ResponseWriter, _ *http.Request) { serve(w, "files/index.html") })
	mux.HandleFunc("GET /files/{name}", func(w http.ResponseWriter, r *http.Request) { serve(w, "files/"+r.PathValue("name")) })
}

func serve(w http.ResponseWriter, name string) {
	body, err := fs.ReadFile(files, name)
	if err != nil {
		http.Error(w, "no such file", http.StatusNotFound)
		return
	}
	h := w.Header()
	h.Set("Content-Type", contentType(name))
	h.Set("Content-Security-Policy", policy)
	h.Set("X-Content-Type-Options", "nosniff")
	h.Set("Referrer-Policy", "no-referrer")
	h.Set("Cache-Control", "no-cache") // An upgrade must not leave an old script with a new page.
	_, _ = w.Write(body)               //nolint:gosec // An embedded file. It fails if the client has gone.
}

// contentType does not ask package mime, which believes the machine's tables:
// a browser runs no module that is served under a wrong type.
func contentType(name string) string {
	switch path.Ext(name) {
	case ".js":
		return "text/javascript; charset=utf-8"
	case ".css":
		return "text/css; charset=utf-8"
	case ".svg":
		return "image/svg+xml"
	}
	return "text/html; charset=utf-8"
}
