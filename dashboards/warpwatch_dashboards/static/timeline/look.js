// The timeline's sizes, colours and figures.

export const ROW = 20, HEADING = 26, AXIS = 24;
export const FONT = `12px -apple-system, BlinkMacSystemFont, "Segoe UI", Inter, Roboto, "Noto Sans", "Liberation Sans", sans-serif`;

// Okabe and Ito's colours, which the colour-blind can tell apart. Idle time is also hatched.
export const BLUE = "#0072b2", GREY = "#9aa0a6", GREEN = "#009e73", VIOLET = "#a98be8";
const SKY = "#56b4e9", ORANGE = "#e69f00";
const RED = "#d55e00", PURPLE = "#cc79a7", YELLOW = "#f0e442";
const CATEGORIES = {
  kernel: ["Kernel", BLUE], copy: ["Copy", GREEN], range: ["NVTX range", SKY],
  call: ["CUDA call", PURPLE], os: ["OS call", GREY], overhead: ["Profiler", YELLOW],
  work: ["GPU work", BLUE], level: ["Counter, 0 to 100%", GREEN], function: ["Your function", SKY], library: ["Library call", PURPLE],
};
export const CAUSES = {
  cpu_stage: RED, input_wait: ORANGE, lock_contention: PURPLE, launch_bound: YELLOW,
  sync_stall: SKY, pageable_copy: GREEN, alloc_in_loop: BLUE, gil_contention: "#b69cf5", copy_bound: "#84d6dd",
  gpu_dependency: "#b08355", startup: "#9cc45f", profiler_distortion: "#f2a9a0", dropped: "#d8d0b8", unexplained: GREY,
};

export const CAUSE_NAMES = {
  cpu_stage: "CPU stage", gil_contention: "GIL contention", launch_bound: "Launch-bound", sync_stall: "Synchronisation",
  alloc_in_loop: "Allocation in the loop", gpu_dependency: "GPU dependency", startup: "Start-up", copy_bound: "Copy-bound",
};
export const causeName = (cause) => CAUSE_NAMES[cause] ?? cause[0].toUpperCase() + cause.slice(1).replaceAll("_", " ");

const RANGE_TINTS = [SKY, "#b5def7", "#8fb0e8", "#84d6dd"]; // so that neighbouring stages differ

export function styleOf([text, category]) {
  const idle = category.startsWith("idle:"), cause = category.slice(5);
  const [label, colour] = idle ? [`Idle: ${causeName(cause)}`, CAUSES[cause]] : CATEGORIES[category] ?? [];
  const hash = [...text.replace(/\d/g, "")].reduce((sum, char) => (sum * 31 + char.codePointAt(0)) % 9973, 0);
  const tint = category === "range" || category === "function" ? RANGE_TINTS[hash % RANGE_TINTS.length] : colour;
  const name = idle ? causeName(cause) + text.slice(cause.length) : text;
  return { name, label: label ?? category, colour: tint ?? GREY, idle, level: category === "level" };
}

// A lone short event must show. Short gaps lie between all kernels, and must not look like idle time.
export function strength({ idle }, busyFraction) {
  const least = idle ? 0.04 : 0.35;
  return Math.min(1, least + (1 - least) * busyFraction);
}

export function duration(ns) {
  const [size, unit] = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]].find(([size]) => ns >= size) ?? [1, "ns"];
  return `${+(ns / size).toPrecision(3)} ${unit}`;
}

export function instant(ns, stepNs) {
  const [size, unit] = stepNs >= 1e8 ? [1e9, "s"] : [1e6, "ms"];
  const digits = Math.max(0, Math.ceil(Math.log10(size / stepNs) - 1e-9));
  return `${(ns / size).toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits })} ${unit}`;
}
