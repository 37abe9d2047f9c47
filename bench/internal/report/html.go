package report

import (
	_ "embed"
	"html/template"
	"io"
)

//go:embed report.html
var page string

// WriteHTML writes the report as a page that needs no other file.
func (r *Report) WriteHTML(w io.Writer) error { return r.render(w, "page") }

// WriteSVG writes the plot that sums up the report.
func (r *Report) WriteSVG(w io.Writer) error { return r.render(w, "summary") }

func (r *Report) render(w io.Writer, part string) error {
	t, err := template.New("page").Funcs(template.FuncMap{
		"summary": (*Report).summary,
		"plots":   (*Scenario).plots,
	}).Parse(page)
	if err != nil {
		return err
	}
	return t.ExecuteTemplate(w, part, r)
}
