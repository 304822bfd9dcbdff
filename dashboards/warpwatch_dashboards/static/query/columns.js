// What a column of a query's result holds. Its cells arrive as text, because JavaScript would round numbers.

/**
 * @typedef {(string | null)[]} Row
 * @typedef {{columns: string[], types: string[], rows: Row[]}} Result
 * @typedef {object} Column
 * @property {string} name
 * @property {"integer" | "real" | "date" | "time" | "nested" | "text"} kind
 * @property {(row: Row) => string | null} text for the table and its CSV
 * @property {(row: Row) => bigint | number | string | null} order its key for sorting; null sorts last
 * @property {(row: Row) => number} value for a chart, a time in ms; not finite where it cannot be drawn
 * @property {(ms: number) => string} [offset] a time's distance from UTC in the column's zone, as "+09:00"
 */

const WRAPPERS = /^(?:(?:Nullable|LowCardinality)\(|SimpleAggregateFunction\(\w+, )+/;
const ISO_DATE = /^\d{4}-\d\d-\d\d$/;
const ISO_TIME = /^\d{4}-\d\d-\d\dT[\d:.]+Z$/;
const QUARTER_HOUR_MS = 900_000; // clocks change only on these
export const UTC = "+00:00";

/** @param {string} offset */
export const offsetMs = (offset) => -Date.parse(`1970-01-01T00:00:00${offset}`);

/** @param {Column} column */
export const isNumeric = ({ kind }) => kind === "integer" || kind === "real";

/** @param {Column} column */
export const isTemporal = ({ kind }) => kind === "date" || kind === "time";

/**
 * A zone that the browser does not know counts as UTC, and so does an old offset with seconds in it.
 * @param {string} timeZone
 * @returns {(ms: number) => string}
 */
function offsetsOf(timeZone) {
  if (timeZone === "UTC") return () => UTC;
  try {
    const format = new Intl.DateTimeFormat("en", { timeZone, timeZoneName: "longOffset" });
    const known = new Map();
    return (ms) => {
      const period = Math.floor(ms / QUARTER_HOUR_MS);
      if (!known.has(period)) known.set(period, format.format(ms).match(/GMT([+-]\d\d:\d\d)$/)?.[1] ?? UTC);
      return known.get(period);
    };
  } catch {
    return () => UTC;
  }
}

/**
 * @param {string} utc ISO 8601, whose fraction of a second may be finer than a `Date`
 * @param {string} offset
 */
function atOffset(utc, offset) {
  if (offset === UTC) return utc;
  const clock = new Date(Date.parse(utc) + offsetMs(offset)).toISOString();
  return clock.slice(0, 19) + utc.slice(19, -1) + offset;
}

/**
 * @param {string} decimal
 * @param {number} scale
 */
function scaled(decimal, scale) {
  const [whole, fraction = ""] = decimal.split(".");
  return BigInt(whole + fraction.padEnd(scale, "0"));
}

/** @param {string} iso */
const epochMs = (iso) => Date.parse(iso) + Number(`0.${iso.slice(23, -1)}`); // with what is finer than 1 ms

/** @param {string} text */
function float(text) {
  return text.endsWith("nan") ? null : Number(text.replace("inf", "Infinity"));
}

/**
 * @param {Result} result
 * @param {number} at
 * @returns {Column}
 */
function column({ columns, types, rows }, at) {
  const type = types[at].replace(WRAPPERS, "");
  /** @type {<T>(read: (cell: string) => T) => (row: Row) => T | null} */
  const known = (read) => (row) => (row[at] === null ? null : read(row[at]));
  /** @param {RegExp} pattern */
  const allMatch = (pattern) => type.startsWith("String") && rows.every((row) => pattern.test(row[at] ?? ""));
  const text = known(String);
  const plain = {
    name: columns[at],
    text,
    order: text,
    value: (/** @type {Row} */ row) => Number(row[at] ?? NaN),
  };
  const value = (/** @type {Row} */ row) => epochMs(row[at] ?? "");

  if (/^(U?Int\d|Interval)/.test(type)) return { ...plain, kind: "integer", order: known(BigInt) };
  if (/^B?Float/.test(type)) return { ...plain, kind: "real", order: known(float) };
  if (type.startsWith("Decimal")) {
    const scale = Number(type.match(/(\d+)\)/)?.[1]);
    return { ...plain, kind: "real", order: known((cell) => scaled(cell, scale)) };
  }
  if (type.startsWith("DateTime") || allMatch(ISO_TIME)) {
    const offset = offsetsOf(type.match(/'(.+)'/)?.[1] ?? "UTC");
    const inZone = known((cell) => atOffset(cell, offset(Date.parse(cell))));
    const order = known((cell) => scaled(cell.slice(0, -1).replace(/[-T:]/g, ""), 9));
    return { ...plain, kind: "time", text: inZone, order, value, offset };
  }
  if (type.startsWith("Date") || allMatch(ISO_DATE)) return { ...plain, kind: "date", value };
  return { ...plain, kind: /^(Array|Map|Tuple|Nested|JSON)/.test(type) ? "nested" : "text" };
}

/** @param {Result} result */
export const columnsOf = (result) => result.columns.map((_, at) => column(result, at));
