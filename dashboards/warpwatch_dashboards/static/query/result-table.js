// A query's result as a table, in which every value can be read in full.

import { table } from "../components/table.js";
import { h } from "../core/dom.js";
import { count } from "../core/format.js";
import { isNumeric } from "./columns.js";

/** @import {Column, Row} from "./columns.js" */

const FIRST_ROWS = 50;
const WRAP_CHARS = 40;
const FOLD_CHARS = 1000; // a longer value would fill the screen

/** @param {string | null} text */
function shown(text) {
  if (text === null) return h("span.muted", "null");
  if (text.length <= FOLD_CHARS) return text;
  const rest = h("details", h("summary", `All ${count([...text].length, "character")}`), text);
  return [h("span.opening", `${text.slice(0, FOLD_CHARS / 4)}…`), rest];
}

/**
 * @param {Column[]} columns
 * @param {Row[]} rows
 */
export function resultTable(columns, rows) {
  /** @param {Column} column */
  const isLong = ({ kind, text }) =>
    kind !== "time" && rows.some((row) => (text(row) ?? "").length > WRAP_CHARS);
  const cells = columns.map((column) => ({
    title: column.name,
    value: column.text,
    order: column.order,
    show: shown,
    kind: isNumeric(column) ? "numeric" : isLong(column) ? "prose" : "text",
  }));
  return h(".result", table("query", cells, rows, { limit: FIRST_ROWS, remembers: false }));
}
