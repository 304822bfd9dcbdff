// A profiler's file, dropped on any page or picked, becomes a capture.

import { PAGE_HEADERS, UNREACHABLE, apiUrl, call, path } from "../core/api.js";
import { fill, h } from "../core/dom.js";
import { bytes, count } from "../core/format.js";
import { go, to } from "../core/route.js";
import { may, needs } from "../core/session.js";
import { isOpen } from "./capture-list.js";
import { dialog } from "./dialog.js";
import { action, link, sentence, toast } from "./widgets.js";

const MAX_FILES = 100;

async function upload(file, limit, bar, signal) {
  if (file.size > limit) throw new Error(`${file.name} is over the limit of ${bytes(limit)}. Run \`warpwatch analyze\` on it instead.`);
  await file.slice(0, 1).arrayBuffer().catch(() => {
    throw new Error(`${file.name} cannot be read. If it is a folder, drop the files in it.`);
  });
  signal.throwIfAborted();
  // Only XMLHttpRequest reports an upload's progress.
  const request = Object.assign(new XMLHttpRequest(), { responseType: "json" });
  signal.addEventListener("abort", () => request.abort());
  request.upload.onprogress = ({ loaded }) => (bar.value = loaded);
  request.open("POST", apiUrl("/capture-files", { name: file.name }));
  Object.entries(PAGE_HEADERS).forEach((header) => request.setRequestHeader(...header));
  request.send(file);
  await new Promise((resolve) => (request.onloadend = resolve));
  if (request.status !== 202) throw new Error(request.response?.detail ?? UNREACHABLE);
  return request.response;
}

const problem = (message) => h(".problem", { role: "alert" }, h("span", sentence(message)));

/** One at a time, because a browser has few connections to the collector. */
async function showFailedAnalyses(rowsByCapture, signal) {
  for (let [capture, row] of rowsByCapture) {
    while (isOpen(capture)) capture = await call("GET", path`/captures/${capture.id}`, { params: { after: capture.revision, wait_s: 20 }, signal });
    if (capture.state !== "done") fill(row, row.firstChild, " could not be analysed.", problem(capture.message));
  }
}

async function uploadAll(files) {
  if (!may("operator")) throw new Error(needs("operator"));
  if (files.length > MAX_FILES) throw new Error(`Give at most ${MAX_FILES} files at a time.`);
  const { max_bytes: limit } = await call("GET", "/capture-files/limit");
  const closing = new AbortController(), close = action("Cancel", () => node.close()), uploaded = new Map();
  const rows = files.map((file) => h("div", file.name, h("progress", { max: file.size || 1, value: 0 })));
  const node = dialog(`Uploading ${files.length > 1 ? count(files.length, "file") : files[0].name}`, h(".stack", rows, h(".actions", close)));
  node.addEventListener("close", () => closing.abort());
  for (const [at, file] of files.entries()) {
    try {
      const capture = await upload(file, limit, rows[at].lastChild, closing.signal);
      uploaded.set(capture, rows[at]);
      fill(rows[at], link(["captures", capture.id], file.name), " is uploaded.");
    } catch (error) {
      fill(rows[at], file.name, problem(error.message));
    }
    if (!node.open) return;
  }
  if (uploaded.size < files.length) {
    close.textContent = "Close";
    return showFailedAnalyses(uploaded, closing.signal).catch((error) => node.open && toast(error.message));
  }
  node.close();
  if (files.length > 1) toast(`${count(files.length, "file")} are uploaded, each as a capture of its own.`);
  go(to(files.length > 1 ? ["captures"] : ["captures", [...uploaded.keys()][0].id]));
}

function take(files) {
  if (files.length) uploadAll([...files]).catch((error) => toast(error.message));
}

export function acceptDrops(signal) {
  const on = (type, handle) => addEventListener(type, (event) => {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", type === "dragover");
    handle?.(event.dataTransfer.files);
  }, { signal });
  on("dragover");
  on("dragleave");
  on("drop", take);
}

export function uploadButton() {
  const input = h("input", { type: "file", multiple: true, hidden: true, onchange: () => (take(input.files), (input.value = "")) });
  return [input, action("Analyse a file", () => input.click(), { role: "operator" })];
}
