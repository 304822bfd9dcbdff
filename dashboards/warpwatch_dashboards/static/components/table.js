// A table that sorts, shows a page of rows at a time, and saves itself as CSV.

import { saveCsv } from "../core/csv.js";
import { h, refill } from "../core/dom.js";
import { UNKNOWN, count } from "../core/format.js";

const views = new Map(); // by name, so that a refresh keeps the order and the length
addEventListener("hashchange", () => views.clear());

const collator = new Intl.Collator("en", { numeric: true });

export const text = (title, value, show) => ({ title, value, show, kind: "text" });
export const prose = (title, value, show) => ({ title, value, show, kind: "prose" });
export const code = (title, value, show) => ({ title, value, show, kind: "code" });
export const numeric = (title, value, show) => ({ title, value, show, kind: "numeric" });
export const controls = (show) => ({ title: "", value: () => null, show: (_, row) => h(".actions", show(row)), kind: "controls" });

const valueOf = ({ value }, row) => (typeof value === "function" ? value(row) : row[value]);

function sorted(rows, column, direction) {
  const compare = (a, b) => (a == null) - (b == null) || direction * (["number", "bigint"].includes(typeof a) ? (a > b) - (a < b) : collator.compare(a, b));
  return rows.map((row) => [column.order ? column.order(row) : valueOf(column, row), row]).sort(([a], [b]) => compare(a, b)).map(([, row]) => row);
}

function cell(column, row) {
  const value = valueOf(column, row), shown = column.show ? column.show(value, row) : value ?? UNKNOWN;
  return h(`td.${column.kind}`, { "data-title": column.title }, column.kind === "code" ? h("span", { title: value }, shown) : [shown]);
}

/** A column's `value` is a key or a function of the row; `show(value, row)` gives what its cell holds, and `order(row)` its key for sorting. */
export function table(name, columns, rows, { limit = 25, csv = true, remembers = true } = {}) {
  if (!remembers || !views.has(name)) views.set(name, { by: null, direction: 1, limit });
  const view = views.get(name), node = h(".table");
  const change = (changes) => {
    Object.assign(view, changes);
    draw();
  };
  const header = (column, at) => {
    const order = view.by === at && (view.direction > 0 ? "ascending" : "descending");
    const onclick = () => change({ by: at, direction: order ? -view.direction : column.kind === "numeric" ? -1 : 1 });
    return column.title ? h(`th.${column.kind}`, { scope: "col", "aria-sort": order }, h("button", { onclick }, column.title)) : h("td");
  };
  const draw = () => {
    const ordered = columns[view.by] ? sorted(rows, columns[view.by], view.direction) : rows, named = columns.filter(({ title }) => title);
    const save = () => saveCsv(`${name}.csv`, named, ordered.map((row) => named.map((column) => valueOf(column, row))));
    const more = rows.length > view.limit;
    refill(node,
      h(".scroll", h("table", { "aria-label": name }, h("thead", h("tr", columns.map(header))),
        h("tbody", ordered.slice(0, view.limit).map((row) => h("tr", columns.map((column) => cell(column, row))))))),
      (more || csv) && h("footer",
        more && [h("span", `${view.limit} of ${count(rows.length, "row")}`), h("button.quiet", { onclick: () => change({ limit: view.limit * 4 }) }, "Show more")],
        csv && h("button.quiet", { onclick: save, "aria-label": `Export ${name} as CSV` }, "Export CSV")));
  };
  draw();
  return node;
}
