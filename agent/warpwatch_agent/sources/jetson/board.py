"""Finds where a Jetson keeps its sensors. The places differ by board and by JetPack release."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from warpwatch_agent.sources.sysfs import read_number, read_text

_THOR_DEVFREQ = "gpu-gpc-0"
_DEVFREQS = (
    "57000000.gpu",
    "17000000.gp10b",
    "17000000.gv11b",
    "17000000.ga10b",
    "17000000.gpu",
    _THOR_DEVFREQ,
)
_LOADS = (
    "sys/devices/gpu.0/load",
    "sys/devices/platform/gpu.0/load",
    "sys/devices/platform/bus@0/17000000.gpu/load",
)
_GPU_ZONES = ("gpu-therm", "gpu-thermal")
# Every sensor of these kinds, for `doctor`'s report. It also shows those that a new board names differently.
SENSOR_FILES = (
    *_LOADS,
    "sys/class/devfreq/*/device/load",
    "sys/class/devfreq/*/cur_freq",
    "sys/class/devfreq/*/max_freq",
    "sys/class/thermal/thermal_zone*/type",
    "sys/class/thermal/thermal_zone*/temp",
    "sys/bus/i2c/drivers/ina*/*/iio:device*/rail_name_*",
    "sys/bus/i2c/drivers/ina*/*/iio:device*/in_power*_input",
    "sys/bus/i2c/drivers/ina*/*/hwmon/hwmon*/*_label",
    "sys/bus/i2c/drivers/ina*/*/hwmon/hwmon*/*_input",
    "var/lib/nvpmodel/status",
    "proc/device-tree/model",
    "proc/device-tree/compatible",
    "etc/nv_tegra_release",
)
_L4T_RELEASE = re.compile(r"R(\d+) \(release\), REVISION: ([\d.]+)")


@dataclass(frozen=True)
class Rail:
    """A supply rail. Its power is the product of `factors`, over `divisor`."""

    name: str
    factors: tuple[Path, ...]
    divisor: float

    def read_w(self) -> float | None:
        watts = 1 / self.divisor
        for path in self.factors:
            if (factor := read_number(path)) is None:
                return None
            watts *= factor
        return max(watts, 0)  # an idle rail's current can read a step below zero


@dataclass(frozen=True)
class Board:
    facts: Mapping[str, str]
    serial: str
    is_thor: bool
    load: Path | None
    devfreq: Path | None
    temperature: Path | None
    rails: tuple[Rail, ...]


def is_jetson(root: Path) -> bool:
    # A container may hide the device tree and lack the release file, but it sees devfreq.
    return bool("nvidia,tegra" in _device_tree(root, "compatible") or l4t_release(root) or _devfreq(root))


def probe(root: Path) -> Board:
    facts = {"board": _device_tree(root, "model"), "l4t": l4t_release(root)}
    devfreq = _devfreq(root)
    is_thor = "nvidia,tegra264" in _device_tree(root, "compatible") or bool(
        devfreq and devfreq.name == _THOR_DEVFREQ
    )
    zones = sorted(root.glob("sys/class/thermal/thermal_zone*"))
    return Board(
        facts={name: value for name, value in facts.items() if value},
        serial=_device_tree(root, "serial-number"),
        is_thor=is_thor,
        load=next((root / path for path in _LOADS if (root / path).exists()), None),
        devfreq=devfreq,
        temperature=next((z / "temp" for z in zones if read_text(z / "type").lower() in _GPU_ZONES), None),
        rails=tuple({rail.name: rail for rail in _rails(root) if rail.name not in ("", "NC")}.values()),
    )


def power_mode(root: Path) -> str:
    """The name of the mode that `nvpmodel` has set, or its number if the name cannot be found."""
    status = re.search(r"pmode:(\d{1,9})", read_text(root / "var/lib/nvpmodel/status"))
    if not status:
        return ""
    mode = int(status[1])
    definition = rf"^\s*<\s*POWER_MODEL\s+ID={mode}\s+NAME=([^\s>]+)"
    named = re.search(definition, read_text(root / "etc/nvpmodel.conf"), re.MULTILINE)
    return named[1] if named else str(mode)


def _device_tree(root: Path, name: str) -> str:
    return read_text(root / "proc/device-tree" / name)


def l4t_release(root: Path) -> str:
    release = _L4T_RELEASE.search(read_text(root / "etc/nv_tegra_release"))
    return f"{release[1]}.{release[2]}" if release else ""


def _devfreq(root: Path) -> Path | None:
    folders = (root / "sys/class/devfreq" / name for name in _DEVFREQS)
    return next((folder for folder in folders if folder.exists()), None)


def _rails(root: Path) -> Iterator[Rail]:
    drivers = root / "sys/bus/i2c/drivers"
    for label in sorted(drivers.glob("ina3221x/*/iio:device*/rail_name_[0-2]")):  # JetPack 4; mW
        yield Rail(read_text(label), (label.with_name(f"in_power{label.name[-1]}_input"),), 1e3)
    for label in sorted(drivers.glob("ina3221/*/hwmon/hwmon*/in[1-3]_label")):  # mV and mA; in7 is a sum
        factors = tuple(label.with_name(f"{kind}{label.name[2]}_input") for kind in ("in", "curr"))
        yield Rail(read_text(label), factors, 1e6)
    for power in sorted(drivers.glob("ina238/*/hwmon/hwmon*/power1_input")):  # Thor's input; microwatts
        yield Rail("VIN", (power,), 1e6)
