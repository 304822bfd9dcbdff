// A bar for each of a result's first rows. Negative bars run left from zero.

import { note } from "../components/widgets.js";
import { h } from "../core/dom.js";
import { count } from "../core/format.js";
import { figure } from "./figure.js";
import { nameOf } from "./series.js";

/** @import {Column, Row} from "./columns.js" */

const MAX_BARS = 20;
const END_CHARS = 50;

/**
 * Only the middle of a very long name is left out, since its end often tells the rows apart.
 * @param {string} name
 */
const shortened = (name) =>
  name.length > 2 * END_CHARS ? `${name.slice(0, END_CHARS)}…${name.slice(-END_CHARS)}` : name;

/**
 * @param {Row[]} rows
 * @param {Column[]} names
 * @param {Column} measure
 */
export function bars(rows, names, measure) {
  const some = rows.slice(0, MAX_BARS);
  const values = some.map(measure.value).filter(Number.isFinite);
  const low = Math.min(0, ...values);
  const span = Math.max(0, ...values) - low || 1;
  /** @param {number} length */
  const percent = (length) => `${100 * (length / span)}%`;
  /** @param {number} value */
  const bar = (value) =>
    Number.isFinite(value) &&
    h(value < 0 ? "span.negative" : "span", {
      style: { marginLeft: percent(Math.min(0, value) - low), width: percent(Math.abs(value)) },
    });
  const line = (/** @type {Row} */ row) => [
    h("span.name", { title: nameOf(names, row) }, shortened(nameOf(names, row))),
    h("span.track", bar(measure.value(row)), low < 0 && h("i.zero", { style: { left: percent(-low) } })),
    h("b", figure(measure.text(row))),
  ];
  return [
    h("h3", measure.name),
    h(".ranking", some.map(line)),
    rows.length > MAX_BARS && note(`The chart shows the first ${MAX_BARS} of ${count(rows.length, "row")}.`),
  ];
}
