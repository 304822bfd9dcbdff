// A report's findings, each with its advice and its evidence.

import { badge, card, facts, sentence } from "../components/widgets.js";
import { h } from "../core/dom.js";
import { number, share } from "../core/format.js";
import { evidenceFacts } from "./evidence.js";
import { causeOf } from "./time-account.js";

function finding(each) {
  const gain = [each.share > 0 && `${share(each.share)} of the time`, each.max_speedup > 1.005 && `up to ${number(each.max_speedup)}× if fixed`].filter(Boolean);
  return h("article.finding",
    h(".actions", each.severity === "problem" ? badge("Problem", "bad") : badge("Note"), h("h3", causeOf(each)), each.location && h("code", each.location), h("small", gain.join(" · "))),
    h("p", sentence(each.summary)), h("p.muted", sentence(each.advice)),
    Object.keys(each.evidence).length > 0 && h("details", h("summary", "Evidence"), facts(evidenceFacts(each.evidence))));
}

export const findings = (all) => all.length > 0 && card("Findings", h(".columns", all.map(finding)));
