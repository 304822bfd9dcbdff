// CSV for spreadsheets, by the same rule as the command's --csv: text never starts a formula.

import { h } from "./dom.js";

const NUMBER = /^-?([\d.]+(e[+-]?\d+)?|inf|nan)$/;

function cell(value, { kind } = {}) {
  if (value == null || typeof value === "number" || (kind === "numeric" && NUMBER.test(value))) return value ?? "";
  const text = (typeof value === "object" ? JSON.stringify(value) : String(value)).replace(/^[=+\-@\t\r]/, "'$&");
  return /[",;\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

export function saveCsv(name, columns, rows) {
  const lines = [columns.map(({ title }) => title), ...rows].map((row) => `${row.map((value, at) => cell(value, columns[at])).join(",") || '""'}\r\n`);
  const href = URL.createObjectURL(new Blob([lines.join("")], { type: "text/csv;charset=utf-8" }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}
