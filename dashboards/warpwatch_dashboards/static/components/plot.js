// Plotly, loaded when first needed. It reads HTML in labels, so names stay in legends that are built here.

import { fill, h, loadScript } from "../core/dom.js";
import { colour, painted, resolved, themed } from "../core/theme.js";
import { afterOutage } from "../core/outage.js";

const DASHES = ["solid", "5px,2px", "2px,2px", "7px,2px,2px,2px"];

/** The look of a chart's nth line. Dashes tell lines apart where colours do not. */
export const lineStyle = (at) => ({ color: themed(`series-${at % 8}`), dash: DASHES[(at % 8) >> 1], width: 1.5 });

export const swatch = ({ color, dash = "solid" }) =>
  h("span.swatch", { style: { borderColor: color, borderTopStyle: { solid: "solid", dot: "dotted", [DASHES[2]]: "dotted" }[dash] ?? "dashed" } });

/** `figure(width)` gives {data, layout}. */
export function plot(height, figure) {
  const node = h(".plot", { style: { height: `${height}px` }, "aria-hidden": "true" });
  const draw = (width) => {
    const { data, layout } = JSON.parse(JSON.stringify(figure(width), (key, value) => (key.endsWith("color") && typeof value === "string" ? resolved(value) : value)));
    const axis = { gridcolor: colour("grid"), zeroline: false, ticks: "outside", ticklen: 4, tickcolor: "transparent" };
    Plotly.react(node, data, {
      width, height, showlegend: false, paper_bgcolor: "transparent", plot_bgcolor: "transparent",
      font: { family: colour("font"), size: 11, color: colour("muted") }, ...layout,
      xaxis: { ...axis, ...layout.xaxis }, yaxis: { ...axis, ...layout.yaxis },
    }, { staticPlot: true });
  };
  const load = (width) => loadScript("/static/plotly.min.js").then(() => draw(width), (error) => {
    fill(node, h(".problem", error.message));
    afterOutage(() => load(fill(node).clientWidth));
  });
  return painted(node, load);
}
