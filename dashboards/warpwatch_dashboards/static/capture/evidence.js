// A finding's evidence in words and units. The end of a field's name gives its unit.

import { bytes, milliseconds, number, percent, share } from "../core/format.js";
import { nameOf } from "../core/names.js";

/** @typedef {(value: number) => string} Format */

/** @type {[RegExp, Format][]} Where the pattern has a group, that part of the name is not shown. */
const UNITS = [
  [/(_ms)$/, milliseconds],
  [/(_us)$/, (us) => milliseconds(us / 1000)],
  [/(_pct)$/, percent],
  [/(?:^|_)(?:share|fraction|occupancy)(?:_|$)/, share],
  [/^bytes$|(_bytes)$/, bytes],
  [/^gb_per_s$|(_gb_per_s)$/, (rate) => `${number(rate)} GB/s`],
  [/^gflops$|(_gflops)$/, (rate) => `${number(rate)} GFLOP/s`],
  [/(_qps|_per_s)$/, (rate) => `${number(rate)} a second`],
];
/** @type {Record<string, string>} */
const TITLES = {
  lost_ms: "Time lost",
  steady_share: "Share of the steady state",
  by_subject_ms: "By stage or function",
  share_of_busy: "Share of the busy time",
  gb_per_s: "Rate",
  bytes: "Size",
  shared_bytes: "Shared memory",
  stdev_us: "Standard deviation",
  gflops: "Achieved",
  flops_per_byte: "FLOP per byte",
};
const ACRONYMS = /\b(sm|dram|gpu|cpu|gil|cuda|api|l1|l2)(s?)\b/gi;
const CODES = ["kind", "limit", "limiter", "cause", "bound"]; // Other texts are the user's own names.

/** @type {(value: unknown, format: Format) => string} */
function shown(value, format) {
  if (typeof value === "number") return format(value);
  if (typeof value === "boolean") return value ? "Yes" : "No";
  if (Array.isArray(value)) return value.map((each) => shown(each, format)).join(", ");
  if (typeof value !== "object") return String(value);
  return Object.entries(value ?? {})
    .map(([name, each]) => `${name}: ${shown(each, format)}`)
    .join(" · ");
}

/**
 * @param {Record<string, unknown>} evidence
 * @returns {[string, string][]}
 */
export const evidenceFacts = (evidence) =>
  Object.entries(evidence).flatMap(([name, value]) => {
    // The keys of a breakdown, such as `by_subject_ms`, are the user's own names. Other objects hold fields.
    if (value?.constructor === Object && !UNITS.some(([pattern]) => pattern.test(name)))
      return evidenceFacts({ ...value });
    const [pattern, format] = UNITS.find(([pattern]) => pattern.test(name)) ?? [/$/, number];
    const words = nameOf(name.slice(0, name.length - (name.match(pattern)?.[1]?.length ?? 0)));
    const title = words.replace(
      ACRONYMS,
      (/** @type {string[]} */ ...[, word, plural]) => word.toUpperCase() + plural,
    );
    const isCode = typeof value === "string" && value && CODES.some((code) => name.endsWith(code));
    return [[TITLES[name] ?? title, isCode ? nameOf(value) : shown(value, format)]];
  });
