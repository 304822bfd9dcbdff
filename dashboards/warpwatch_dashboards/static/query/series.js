// Divides a result's rows into series, and thins a series for drawing without losing its extremes.

import { UNKNOWN } from "../core/format.js";
import { isNumeric } from "./columns.js";

/**
 * @import {Column, Row} from "./columns.js"
 * @typedef {{ms: number, value: number, row: Row}} Point
 */

const IDENTIFIER = /^(\w+\.)?(gpu|mig|pid|device|rank|code|id|index|\w+_(id|index))$/i;
const GAP_SPACINGS = 1.75; // one missing row makes a gap, and a long month does not

/**
 * @template T, K
 * @param {T[]} items
 * @param {(item: T) => K} keyOf
 */
export function grouped(items, keyOf) {
  /** @type {Map<K, T[]>} */
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    groups.get(key)?.push(item) ?? groups.set(key, [item]);
  }
  return groups;
}

/**
 * @param {Column[]} columns
 * @returns {(row: Row) => string}
 */
export const keyOf = (columns) => (row) => JSON.stringify(columns.map(({ text }) => text(row)));

/**
 * @param {Column[]} names
 * @param {Row} row
 */
export const nameOf = (names, row) =>
  names.map((each) => (isNumeric(each) ? `${each.name} ` : "") + (each.text(row) ?? UNKNOWN)).join(" · ");

/**
 * Whether the column says what a row is about, and is no measurement.
 * @param {Column} column
 */
export const isName = ({ kind, name }) => kind === "text" || (kind === "integer" && IDENTIFIER.test(name));

/**
 * The columns that tell one series from another, or null if each row is about something else.
 * Where rows still share a time, a column of a few small integers counts too, whatever it is called.
 * @param {Column[]} columns
 * @param {Row[]} rows
 * @param {Column} time
 */
export function seriesColumns(columns, rows, time) {
  /** @param {Column[]} some */
  const distinct = (some) => new Set(rows.map(some.length > 1 ? keyOf(some) : some[0].text)).size;
  // Text that differs in every row, such as a message, would make a series of each row.
  const names = columns.filter((column) => isName(column) && distinct([column]) < rows.length);
  if (names.length ? distinct(names) === rows.length : columns.some(isName)) return null;

  const numbers = columns.filter((column) => isNumeric(column) && !isName(column));
  /** @param {Column} column */
  const size = ({ kind, value }) =>
    kind === "integer" ? rows.reduce((most, row) => Math.max(most, Math.abs(value(row)) || 0), 0) : Infinity;
  let points = distinct([time, ...names]);
  if (points === rows.length) return names;
  for (const column of numbers.sort((a, b) => size(a) - size(b)).slice(0, -1)) {
    if (column.kind !== "integer" || distinct([column]) > (2 * rows.length) / points) continue;
    const more = distinct([time, ...names, column]);
    if (more > points) names.push(column);
    points = more;
  }
  return names;
}

/** @param {Point[]} points */
export const lowest = (points) => points.reduce((a, b) => (b.value < a.value ? b : a));

/** @param {Point[]} points */
export const highest = (points) => points.reduce((a, b) => (b.value > a.value ? b : a));

/**
 * The median time from one point to the next.
 * @param {{ms: number}[]} points in order of time
 */
export function usualSpacing(points) {
  const spacings = Float64Array.from(points.slice(1), ({ ms }, at) => ms - points[at].ms).filter(Boolean);
  return spacings.sort()[(spacings.length - 1) >> 1] ?? 0;
}

/**
 * The first, lowest, highest and last point of each step, with null wherever the line must break.
 * @param {Point[][]} steps the points of each step that has any, in order of time
 * @param {number} spacingMs of the series' rows, including those without a value
 * @param {number} stepMs
 */
export function thinned(steps, spacingMs, stepMs) {
  const gapMs = Math.max(GAP_SPACINGS * spacingMs, stepMs);
  return steps.flatMap((points, at) => {
    const kept = new Set([points[0], lowest(points), highest(points), points[points.length - 1]]);
    const follows = points[0].ms - (steps[at - 1]?.at(-1)?.ms ?? Infinity) <= gapMs;
    return [...(follows ? [] : [null]), ...[...kept].sort((a, b) => a.ms - b.ms)];
  });
}
