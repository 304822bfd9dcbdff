// A chart for a query's result, where its shape suggests one: lines if it has a time, or else bars.

import { fill, h } from "../core/dom.js";
import { bars } from "../query/bars.js";
import { isNumeric, isTemporal } from "../query/columns.js";
import { lines } from "../query/lines.js";
import { isName, seriesColumns } from "../query/series.js";
import { card, note, select } from "./widgets.js";

const MAX_MEASURES = 4;

function varies({ value }, rows) {
  const first = rows.map(value).find(Number.isFinite);
  return rows.some((row) => Math.abs(value(row) - first) > 0);
}

export function resultChart(columns, rows) {
  if (rows.length < 2) return null;
  const clock = columns.find((column) => isTemporal(column) && varies(column, rows));
  const series = clock && seriesColumns(columns, rows, clock), time = series && clock;
  const names = series ?? columns.filter((column) => isName(column) || column.kind === "nested");
  const measures = columns.filter((column) => isNumeric(column) && !isName(column) && !names.includes(column) && rows.some((row) => Number.isFinite(column.value(row))));
  if (!measures.length || !(time || names.length)) return null;

  const body = h(".stack"), together = measures.slice(0, time ? MAX_MEASURES : 1);
  const draw = (drawn) => {
    const rest = columns.filter((column) => column !== time && !names.includes(column) && !drawn.includes(column));
    fill(body, time ? lines(rows, time, names, drawn) : bars(rows, names, drawn[0]),
      rest.length > 0 && note(`Columns not drawn: ${rest.map(({ name }) => name).join(", ")}.`));
  };
  draw(together);
  const choices = [...(together.length > 1 ? [together] : []), ...measures.map((measure) => [measure])];
  const options = choices.map((some, at) => [at, some.length > 1 ? `${some.length} columns together` : some[0].name]);
  const onchange = (event) => draw(choices[event.target.value]);
  return card(["Chart", choices.length > 1 && select({ "aria-label": "Column to draw", onchange }, options)], body);
}
