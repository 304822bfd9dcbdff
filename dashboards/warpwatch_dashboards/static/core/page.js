// One visit to one view: its parameters, and its live parts, which all stop when the view is left.

import { call } from "./api.js";
import { isOutage, outlastOutage, retryDelayMs } from "./outage.js";
import { takePrefetched } from "./arrival.js";
import { h, refill, sentence } from "./dom.js";
import { timeRange } from "./route.js";

const REFRESH_S = 10;
const FINAL_STATUSES = [400, 404]; // Asking again would get the same answer.

export class Page {
  #leaving = new AbortController();
  #loads = [];
  #refreshers = [];

  constructor(params) {
    this.params = params;
    this.title = "";
  }

  get signal() { return this.#leaving.signal; }
  leave() { this.#leaving.abort(); }
  getPatiently = (route, params) => outlastOutage(() => this.get(route, params), this.signal);
  get = (route, params) => takePrefetched(route, params) ?? call("GET", route, { params, signal: this.signal });

  /** The time range as the API takes it. A live one ends at the collector's own now. */
  get period() {
    const { name, start, end } = timeRange(this.params);
    return { since: new Date(start).toISOString(), until: name ? null : new Date(end).toISOString() };
  }

  /** Resolves when every part has drawn once, the parts within parts too. */
  async loaded() {
    while (this.#loads.length) await Promise.all(this.#loads.splice(0));
  }

  refresh = () => Promise.all(this.#refreshers.map((refresh) => refresh(true)));

  /** A part that shows `draw(await load())` and keeps it fresh. An error leaves the last good answer in view.
   * `everyS` may be a function of the answer. At 0 the part is final. After an outage, any part tries again. */
  live(load, draw, everyS = REFRESH_S) {
    const problem = h(".problem", { role: "alert" }), content = h(".stack", h(".loading", "Loading…"));
    const part = h(".live", problem, content);
    let shown, timer, turn = 0, failures = 0, periodS = typeof everyS === "function" ? REFRESH_S : everyS;
    const refresh = async (forced) => {
      clearTimeout(timer);
      const mine = ++turn, began = performance.now();
      try {
        if (forced || !isInUse(part)) {
          const data = await load(), text = JSON.stringify(data);
          if (mine !== turn || this.signal.aborted) return;
          if (text !== shown && (forced || !isInUse(part))) {
            refill(content, draw(data));
            shown = text;
          }
          if (text === shown) [failures, periodS] = [0, typeof everyS === "function" ? everyS(data) : everyS];
          problem.replaceChildren();
        }
      } catch (error) {
        if (mine !== turn || this.signal.aborted) return;
        failures = isOutage(error) ? failures + 1 : 0;
        if (!shown) content.replaceChildren();
        refill(problem, h("span", sentence(error.message), shown && " What follows may be out of date."),
          !FINAL_STATUSES.includes(error.status) && h("button", { onclick: () => refresh(true) }, "Try again"));
      }
      // A slow answer is asked for less often, so that open tabs cannot swamp the collector.
      const restMs = 5 * (performance.now() - began);
      if (failures && !this.signal.aborted) timer = setTimeout(refresh, Math.max(retryDelayMs(failures), Math.min(restMs, REFRESH_S * 1000)));
      else if (periodS && !this.signal.aborted) timer = setTimeout(refresh, Math.max(periodS * 1000, restMs));
    };
    this.signal.addEventListener("abort", () => clearTimeout(timer));
    this.#refreshers.push((forced) => (periodS || failures) && refresh(forced));
    this.#loads.push(refresh(true));
    return part;
  }

  /** A part that is drawn once. */
  once(load, draw) { return this.live(load, draw, 0); }
}

function isInUse(part) {
  const selection = getSelection();
  return document.hidden || part.matches(":active") || Boolean(part.querySelector("select:focus, input:focus")) ||
    (!selection.isCollapsed && part.contains(selection.anchorNode));
}
