// A capture's timeline. Its window is kept in the address, so that a link leads to one gap.

import { path } from "../core/api.js";
import { h, whenSized } from "../core/dom.js";
import { isOutage, retryDelayMs } from "../core/outage.js";
import { here } from "../core/route.js";
import { Timeline } from "../timeline/timeline.js";

/** Returns {node, showGap(gap)}. `key` names the address's parameter for the window. */
export function timelineOf(page, id, key = "ns") {
  let timeline, retry;
  const supply = async (start, end, width) => {
    clearTimeout(retry);
    const data = await page.get(path`/captures/${id}/timeline`, { start_ns: start, end_ns: end, width_px: Math.min(width, 4096) }).catch((error) => {
      if (isOutage(error) && !page.signal.aborted) retry = setTimeout(() => ((timeline.status.textContent = ""), timeline.fetch(start, end)), retryDelayMs(2));
      throw error;
    });
    const isWhole = start <= data.first_ns && end >= data.last_ns;
    if (start !== null && !page.signal.aborted) history.replaceState(null, "", here({ [key]: isWhole ? null : `${start}_${end}` }));
    return data;
  };
  const node = whenSized(h(".timeline"), () => {
    if (timeline || page.signal.aborted) return;
    timeline = new Timeline(node, supply);
    page.signal.addEventListener("abort", () => timeline.destroy());
    const [start, end] = (page.params[key] ?? "").split("_").map(Number);
    if (start < end) timeline.show(start, end);
  });
  return { node, showGap: (gap) => timeline?.showGap(gap) };
}
