// A result's number as a chart writes it.

import { number, UNKNOWN } from "../core/format.js";

const LONGEST_PLAIN = 1e21;

/**
 * The text itself is formatted, so that a large integer keeps its digits.
 * @param {string | null} text
 * @returns {string}
 */
export function figure(text) {
  if (text === null) return UNKNOWN;
  return Math.abs(Number(text)) < LONGEST_PLAIN && !text.includes("e") ? number(text) : text;
}
