// Captures, newest first.

import { captureButton } from "../components/capture-button.js";
import { OPEN_STATES, captureList } from "../components/capture-list.js";
import { captureTabs } from "../components/capture-tabs.js";
import { choice } from "../components/filters.js";
import { uploadButton } from "../components/upload.js";
import { card, heading } from "../components/widgets.js";
import { h } from "../core/dom.js";
import { nameOf } from "../core/names.js";
import { here } from "../core/route.js";

const PAGE = 100;

export default function captures(page) {
  page.title = "Captures";
  const { host, workload, state, origin, schedule, until } = page.params;
  const words = (all, ...each) => [["", all], ...each.map((word) => [word, nameOf(word)])];
  const chips = Object.entries({ host, workload, schedule, until }).filter(([, value]) => value)
    .map(([name, value]) => h("a.chip", { href: here({ [name]: null }), "aria-label": `Remove the filter ${value}` }, `${name} ${value} ×`));
  const list = (found) => [
    captureList(found, { limit: PAGE, help: "Press Capture to record a running program, or drop a profiler's file on this page." }),
    found.length === PAGE && h("a", { href: here({ until: found.at(-1).created }) }, "Older captures"),
  ];
  return [
    heading("Captures", "Drop nsys, ncu or trtexec files, or PyTorch traces (.json, .json.gz), on any page to analyse them.", captureTabs("Captures"), uploadButton(), captureButton(() => ({ host, workload }))),
    card(["Newest first", chips, choice("state", "State", words("Any state", "done", ...OPEN_STATES, "failed", "refused", "expired", "cancelled")),
      choice("origin", "Asked by", words("Asked by anyone", "person", "incident", "schedule", "host", "file"))],
    page.live(() => page.get("/captures", { host, workload, state, origin, schedule, until, limit: PAGE }), list, 5)),
  ];
}
