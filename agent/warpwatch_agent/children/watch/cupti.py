"""CUPTI's PM sampling, which reads a whole GPU's counters from a process that has no CUDA context."""

import ctypes
import os
import sys
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from warpwatch_agent.sources.jetson.board import is_jetson
from warpwatch_runtime.errors import WarpwatchError

_SHARE = ".avg.pct_of_peak_sustained_elapsed"
# For each figure, the names that chips of different generations have for it. The most important come first.
METRICS = {
    "busy": (f"gr__cycles_active{_SHARE}",),
    "sm": (f"sm__cycles_active{_SHARE}",),
    "tensor": tuple(f"sm__pipe_tensor_cycles_active_realtime{suffix}{_SHARE}" for suffix in ("", "_v2")),
    "dram_read": (f"dram__read_throughput{_SHARE}", f"dramc__read_throughput{_SHARE}"),
    "dram_write": (f"dram__write_throughput{_SHARE}", f"dramc__write_throughput{_SHARE}"),
    "pcie_read": ("pcie__read_bytes.sum",),
    "pcie_write": ("pcie__write_bytes.sum",),
}
# The samples are drained while they are taken, so small buffers will do. Both are in the host's memory.
_HARDWARE_BUFFER_BYTES = 16 << 20
_SAMPLES_PER_DECODE = 512
_JETPACK_FOLDERS = ("usr/local/cuda/lib64", "usr/local/cuda/extras/CUPTI/lib64")
_PM_SAMPLING, _BY_GPU_TIME, _IMAGE_FULL = 1, 1, 1

# Every function takes one structure. Its fields after `structSize` and `pPriv` are given here in order, as
# CUDA 12.6 declares them; later versions accept the shorter structure. All are 64 bits wide unless marked.
_FUNCTIONS = {
    "ProfilerInitialize": "",
    "DeviceGetChipName": "device chip",
    "ProfilerHostInitialize": "kind:32 chip available host",
    "ProfilerHostDeinitialize": "host",
    "ProfilerHostConfigAddMetrics": "host names count",
    "ProfilerHostGetConfigImageSize": "host size",
    "ProfilerHostGetConfigImage": "host size image",
    "ProfilerHostGetNumOfPasses": "size image passes",
    "ProfilerHostEvaluateToGpuValues": "host image size index names count values",
    "PmSamplingGetCounterAvailability": "device size image",
    "PmSamplingEnable": "device sampler",
    "PmSamplingSetConfig": "sampler size image buffer_bytes interval_ns trigger:32 append_mode:32",
    "PmSamplingGetCounterDataSize": "sampler names count max_samples:32 size",
    "PmSamplingCounterDataImageInitialize": "sampler size image",
    "PmSamplingStart": "sampler",
    "PmSamplingStop": "sampler",
    "PmSamplingDecodeData": "sampler image size stop_reason:32 overflow:8",
    "PmSamplingGetCounterDataInfo": "image size total populated completed",
    "PmSamplingCounterDataGetSampleInfo": "sampler image size index start_ns end_ns",
    "PmSamplingDisable": "sampler",
}
_WIDTHS = {"": ctypes.c_uint64, "32": ctypes.c_uint32, "8": ctypes.c_uint8}
_NO_RIGHTS = (
    "the driver gives them only to administrators. Run as root, or with CAP_PERFMON from driver 565 on"
)
_UNSUPPORTED = "this GPU does not have them. They need Turing or later"
_REASONS = {
    26: "another program is using them, such as DCGM's profiling module, Nsight or another watch",
    27: _UNSUPPORTED,
    33: "this virtual GPU does not have them",
    35: _NO_RIGHTS,
    40: "profiling is not enabled for this virtual GPU",
    41: "they are switched off under confidential computing",
    42: _UNSUPPORTED,
    43: "they cannot be read under MIG",
    45: "they cannot be read under WSL",
}


class NoCounters(WarpwatchError):
    """The message completes the sentence "The GPU's counters are missing, because ..."."""


def _structure(name: str) -> Any:
    declared = (field.partition(":") for field in f"struct_size private {_FUNCTIONS[name]}".split())
    return type(name, (ctypes.Structure,), {"_fields_": [(key, _WIDTHS[bits]) for key, _, bits in declared]})


class Cupti:
    def __init__(self, cuda_major: int, root: Path = Path("/")) -> None:
        """Load the CUPTI that suits a driver for that version of CUDA."""
        if cuda_major < 12:
            raise NoCounters(f"they need CUDA 12.6 or later, and the driver is for CUDA {cuda_major}")
        wheel = Path("cu13/lib/libcupti.so.13" if cuda_major >= 13 else "cuda_cupti/lib/libcupti.so.12")
        paths = [Path(folder, "nvidia", wheel) for folder in sys.path]
        remedy = "Install warpwatch in an environment of its own"
        if is_jetson(root):  # NVIDIA builds CUDA 12 for Jetsons apart from that for Arm servers.
            paths[:0] = (root / folder / wheel.name for folder in _JETPACK_FOLDERS)
            remedy = "Use JetPack 6.1 or later, with its cuda-cupti package"
        try:
            library = ctypes.CDLL(str(next(filter(os.path.exists, paths), wheel.name)))
            self._functions = {name: (library[f"cupti{name}"], _structure(name)) for name in _FUNCTIONS}
        except (OSError, AttributeError) as error:
            raise NoCounters(f"no CUPTI of CUDA 12.6 or later is installed. {remedy}") from error

    def call(self, name: str, **fields: Any) -> Any:
        """A field is a number, or a ctypes array whose address is meant. Returns the filled structure."""
        function, structure = self._functions[name]
        last = getattr(structure, structure._fields_[-1][0])
        numbers = {key: x if isinstance(x, int) else ctypes.addressof(x) for key, x in fields.items()}
        parameters = structure(struct_size=last.offset + last.size, **numbers)
        if status := function(ctypes.byref(parameters)):
            raise NoCounters(_REASONS.get(status, f"cupti{name} failed with error {status}"))
        return parameters


class Configuration:
    """As many of `METRICS` as a chip can count at the same time."""

    def __init__(self, cupti: Cupti, chip: Any, available: Any = 0) -> None:
        self._cupti, self._chip, self._available = cupti, chip, available
        self.metrics = {figure: names[0] for figure, names in METRICS.items()}
        if not self._fits(list(self.metrics.values())):
            self.metrics = {}
            for figure, names in METRICS.items():
                if name := next((n for n in names if self._fits([*self.metrics.values(), n])), None):
                    self.metrics[figure] = name
        if "busy" not in self.metrics:
            raise NoCounters(_UNSUPPORTED)

    def _fits(self, names: Sequence[str]) -> bool:
        """If they do, `host`, `names` and `image` are set for them."""
        call = self._cupti.call
        chip = {"chip": self._chip, "available": self._available}
        host = call("ProfilerHostInitialize", kind=_PM_SAMPLING, **chip).host
        array = (ctypes.c_char_p * len(names))(*(name.encode() for name in names))
        try:
            call("ProfilerHostConfigAddMetrics", host=host, names=array, count=len(names))
            image = ctypes.create_string_buffer(call("ProfilerHostGetConfigImageSize", host=host).size)
            call("ProfilerHostGetConfigImage", host=host, size=len(image), image=image)
            passes = call("ProfilerHostGetNumOfPasses", size=len(image), image=image).passes
        except NoCounters:
            passes = 0
        if passes == 1:
            self.host, self.names, self.image = host, array, image
        else:
            call("ProfilerHostDeinitialize", host=host)
        return bool(passes == 1)


class PmSampler:
    """One GPU's sampler. The driver releases the counters when this process ends, however it ends."""

    def __init__(self, cupti: Cupti, device: int, interval_ns: int) -> None:
        call = self._call = cupti.call
        chip = call("DeviceGetChipName", device=device).chip
        available = ctypes.create_string_buffer(call("PmSamplingGetCounterAvailability", device=device).size)
        call("PmSamplingGetCounterAvailability", device=device, size=len(available), image=available)
        config = self.configuration = Configuration(cupti, chip, available)
        sampler = self._sampler = call("PmSamplingEnable", device=device).sampler
        pace = {"buffer_bytes": _HARDWARE_BUFFER_BYTES, "interval_ns": interval_ns, "trigger": _BY_GPU_TIME}
        call("PmSamplingSetConfig", sampler=sampler, size=len(config.image), image=config.image, **pace)
        self._names = {"names": config.names, "count": len(config.names)}
        size = call(
            "PmSamplingGetCounterDataSize", sampler=sampler, max_samples=_SAMPLES_PER_DECODE, **self._names
        ).size
        self._data = {"image": ctypes.create_string_buffer(size), "size": size}

    def start(self) -> None:
        self._call("PmSamplingStart", sampler=self._sampler)

    def stop(self) -> None:
        self._call("PmSamplingStop", sampler=self._sampler)

    def close(self) -> None:
        self._call("PmSamplingDisable", sampler=self._sampler)

    def drain(self) -> Iterator[tuple[int, int, list[float]]]:
        """The new samples: start and end in wall time, and a value for each configured metric."""
        call, data, host = self._call, self._data, self.configuration.host
        values = (ctypes.c_double * len(self.configuration.names))()
        more = True
        while more:
            call("PmSamplingCounterDataImageInitialize", sampler=self._sampler, **data)
            more = call("PmSamplingDecodeData", sampler=self._sampler, **data).stop_reason == _IMAGE_FULL
            for index in range(call("PmSamplingGetCounterDataInfo", **data).completed):
                times = call("PmSamplingCounterDataGetSampleInfo", sampler=self._sampler, index=index, **data)
                call(
                    "ProfilerHostEvaluateToGpuValues",
                    host=host,
                    index=index,
                    values=values,
                    **data,
                    **self._names,
                )
                yield times.start_ns, times.end_ns, list(values)


def open_samplers(interval_ns: int) -> dict[str, PmSampler]:
    """A sampler for each GPU that CUDA shows to this process, by UUID."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise NoCounters("CUDA's library, libcuda.so.1, does not load") from error
    version, count, identity = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if status := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        raise NoCounters(f"CUDA does not start (error {status})")
    cuda.cuDriverGetVersion(ctypes.byref(version))
    cupti = Cupti(version.value // 1000)
    cupti.call("ProfilerInitialize")
    samplers = {}
    for device in range(count.value):
        cuda.cuDeviceGetUuid(identity, device)
        samplers[f"GPU-{uuid.UUID(bytes=identity.raw)}"] = PmSampler(cupti, device, interval_ns)
    return samplers
