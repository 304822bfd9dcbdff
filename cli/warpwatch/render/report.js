// Starts the timeline from the one window that the page carries, gzipped, in base64.

const element = document.getElementById("timeline");
function unpack(id) {
  const bytes = Uint8Array.from(atob(document.getElementById(id).textContent), (char) => char.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}
const whole = element && unpack("lanes");
const timeline = element && new Timeline(element, () => whole);
for (const button of document.querySelectorAll("button[data-gap]")) {
  button.addEventListener("click", () => timeline.showGap(JSON.parse(button.dataset.gap)));
}
const flames = document.getElementById("flame-graph");
if (flames) flames.append(flameGraph(await unpack("stacks")));
const grid = document.getElementById("rank-grid");
if (grid) grid.append(rankGrid(await unpack("job")));
