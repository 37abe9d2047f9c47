// A table that is filtered, sorted and paged, so that its size in the document
// does not grow with the number of its rows.

import { h, update } from "./dom.js";
import { count } from "./format.js";

export class Table {
  page = 0;
  sortBy = 0;
  reversed = false;

  // A column has a title, cell(row), and optionally a class and key(row) to sort
  // by: text from A, and numbers from the largest. Rows that tie keep their order.
  // words(row) is what the filter searches, and note(row) a line below the row.
  constructor(section, { title, pageSize, columns, words, note = () => "", empty, sortBy = 0 }) {
    Object.assign(this, { section, title, pageSize, columns, words, note, empty, sortBy });
    section.addEventListener("click", (event) => {
      const { sort, turn } = event.target.closest("button")?.dataset ?? {};
      if (sort) {
        this.reversed = Number(sort) === this.sortBy && !this.reversed;
        this.sortBy = Number(sort);
        this.page = 0;
      } else if (turn) {
        this.page += Number(turn);
      } else {
        return;
      }
      this.draw();
    });
  }

  show(rows, filter, summary) {
    if (filter !== this.filter) this.page = 0;
    Object.assign(this, { rows, filter, summary });
    this.draw();
  }

  draw() {
    const rows = this.chosen();
    const pages = Math.max(1, Math.ceil(rows.length / this.pageSize));
    this.page = Math.min(this.page, pages - 1);
    const first = this.page * this.pageSize;
    const shown = rows.slice(first, first + this.pageSize);

    this.section.hidden = this.rows.length === 0 && !this.empty;
    update(
      this.section,
      h("div", { class: "heading" },
        h("h2", {}, this.title),
        h("span", { class: "muted" }, this.summary),
        pages > 1 && h("nav", { "aria-label": `Pages of ${this.title}` },
          h("span", { class: "muted" }, `${count(first + 1)}–${count(first + shown.length)} of ${count(rows.length)}`),
          h("button", { "data-turn": -1, disabled: this.page === 0, "aria-label": "Previous page" }, "‹"),
          h("button", { "data-turn": 1, disabled: this.page === pages - 1, "aria-label": "Next page" }, "›"))),
      h("div", { class: "card" },
        shown.length === 0
          ? h("p", { class: "muted" }, this.rows.length ? "Nothing matches the filter." : this.empty)
          : h("table", {},
            h("thead", {}, h("tr", {}, this.columns.map((column, i) => this.header(column, i)))),
            shown.map((row) => this.body(row)))),
    );
  }

  chosen() {
    const terms = this.filter.toLowerCase().split(/\s+/).filter(Boolean);
    const { key } = this.columns[this.sortBy];
    const order = (a, b) => (typeof a === "string" ? (a > b) - (a < b) : b - a);
    return this.rows
      .filter((row) => terms.every((term) => this.words(row).join(" ").toLowerCase().includes(term)))
      .sort((a, b) => order(key(a), key(b)) * (this.reversed ? -1 : 1));
  }

  header(column, i) {
    let direction;
    if (i === this.sortBy) direction = (typeof column.key(this.rows[0]) === "string") === this.reversed ? "descending" : "ascending";
    return h("th", { scope: "col", class: column.class, "aria-sort": direction },
      column.key ? h("button", { "data-sort": i }, column.title) : column.title);
  }

  body(row) {
    const note = this.note(row);
    return h("tbody", {},
      h("tr", {}, this.columns.map((column) => h("td", { class: column.class }, column.cell(row)))),
      note && h("tr", { class: "note" }, h("td", { colspan: this.columns.length }, h("div", {}, note))));
  }
}
