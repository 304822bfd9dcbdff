// Says why a view is empty or incomplete: its samples are still being summed up, or lie outside its range.

import { h } from "../core/dom.js";
import { count, instant } from "../core/format.js";
import { fixedRange, here } from "../core/route.js";
import { empty } from "./widgets.js";

/**
 * @typedef {import("../core/page.js").Page} Page
 * @typedef {Record<string, unknown>} Selection the host, workload, model and labels that a view is about
 *
 * @typedef {object} Coverage
 * @property {boolean} sampled
 * @property {number} pending_hosts
 * @property {string | null} nearest_since
 * @property {string | null} nearest_until
 */

/** @type {(page: Page, selection: Selection) => Promise<Coverage>} */
const getCoverage = (page, selection) => page.get("/views/coverage", { ...page.period, ...selection });

/**
 * A banner that shows while history is being summed up. When that ends, the whole page is refreshed.
 * @param {Page} page
 * @param {Selection} selection
 */
export function pendingBanner(page, selection = {}) {
  let wasPending = false;
  const load = async () => (await getCoverage(page, selection)).pending_hosts;
  /** @param {number} hosts */
  const draw = (hosts) => {
    if (wasPending && !hosts) setTimeout(page.refresh);
    wasPending = hosts > 0;
    return (
      wasPending &&
      h(
        ".pending",
        { role: "status" },
        h("strong", `Samples of ${count(hosts, "host")} are still being summed up.`),
        " Charts and figures are incomplete until this message goes.",
      )
    );
  };
  const part = page.live(load, draw);
  part.classList.add("seldom");
  return part;
}

/**
 * Loads a view's data. If that is empty, it also finds out why.
 * @template Data
 * @param {Page} page
 * @param {Selection} selection
 * @param {() => Promise<Data>} load
 * @param {(data: Data) => boolean} isEmpty
 * @returns {Promise<[Data, Coverage | null]>}
 */
export async function withCoverage(page, selection, load, isEmpty) {
  const data = await load();
  if (!isEmpty(data)) return [data, null];
  const coverage = await getCoverage(page, selection);
  // The samples may have been summed up between the two requests.
  return [coverage.sampled ? await load() : data, coverage];
}

/**
 * What an empty view shows, unless its samples are pending. It offers the nearest samples, or else `help`.
 * @param {Coverage} coverage
 * @param {string} title
 * @param {...unknown} help
 */
export function noSamples(coverage, title, ...help) {
  const { pending_hosts: pending, nearest_since: since, nearest_until: until } = coverage;
  if (pending) return empty("Samples have arrived", "They will show here once they are summed up.");
  if (!(since && until)) return empty(title, help);
  const href = here(fixedRange(Date.parse(since), Date.parse(until)));
  return empty(
    title,
    `The nearest samples are from ${instant(since)} to ${instant(until)}. `,
    h("a", { href }, "Jump to them"),
  );
}
