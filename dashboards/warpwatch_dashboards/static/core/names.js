// What the API's words are called on a page. A word that is not here shows as itself.

import { CAUSE_NAMES } from "../timeline/look.js";

const NAMES = new Map(Object.entries({
  ...CAUSE_NAMES,
  memory_bound: "Memory-bound", compute_bound: "Compute-bound", latency_bound: "Latency-bound",
  saturated_no_overlap: "Saturated", gpu_lost: "GPU lost", gpu_recovered: "GPU recovered",
  h2d: "Copy to the GPU", d2h: "Copy from the GPU",
  no_tensor_cores: "No tensor cores", unfused: "Unfused kernels",
  exposed_communication: "Exposed communication", straggler: "Straggler",
  healthy: "No problem", no_gpu_work: "No GPU work", pytorch: "PyTorch",
}));

export const KINDS = new Map(); // the title of each kind of incident, from the API
export const nameOf = (word) => KINDS.get(word) ?? NAMES.get(word) ?? word[0].toUpperCase() + word.slice(1).replaceAll("_", " ");
export const toolName = (tool) => NAMES.get(tool) ?? tool;

/** The metrics that have a chart, in the order in which they are shown: [title, unit]. */
export const METRICS = {
  util_pct: ["Utilisation", "%"], sm_active_pct: ["SM activity", "%"], mem_used_mib: ["GPU memory", "MiB"],
  power_w: ["Power", "W"], temp_c: ["Temperature", "°C"], sm_clock_mhz: ["SM clock", "MHz"],
  board_power_w: ["Module power", "W"], emc_util_pct: ["Memory controller (EMC)", "%"],
  dla_util_pct: ["Deep learning accelerator", "%"], vic_util_pct: ["Video compositor (VIC)", "%"],
  enc_util_pct: ["Video encoder", "%"], dec_util_pct: ["Video decoder", "%"],
  tensor_active_pct: ["Tensor cores", "%"], sm_occupancy_pct: ["SM occupancy", "%"], dram_active_pct: ["Memory bandwidth", "%"],
  mem_util_pct: ["Memory busy", "%"], gr_active_pct: ["Graphics engine", "%"],
  pcie_rx_mib_s: ["PCIe to the GPU", "MiB/s"], pcie_tx_mib_s: ["PCIe from the GPU", "MiB/s"],
  nvlink_rx_mib_s: ["NVLink to the GPU", "MiB/s"], nvlink_tx_mib_s: ["NVLink from the GPU", "MiB/s"],
  mem_temp_c: ["Memory temperature", "°C"], mem_clock_mhz: ["Memory clock", "MHz"], fan_pct: ["Fan", "%"],
  cpu_pct: ["Host CPU", "%"], iowait_pct: ["Host I/O wait", "%"], ram_used_mib: ["Host memory", "MiB"],
};

export const MAIN_METRICS = Object.keys(METRICS).slice(0, 6);
export const metricTitle = (name) => METRICS[name]?.[0] ?? nameOf(name);
