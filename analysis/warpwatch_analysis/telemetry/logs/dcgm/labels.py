"""Finds a series' host, GPU and workload among its labels, however Prometheus has relabelled them."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from warpwatch_runtime.pod_names import guess_owner

_HOST_LABELS = (
    "exported_hostname",
    "hostname",
    "node",
    "kubernetes_node",
    "node_name",
    "nodename",
    "host",
    "exported_instance",
    "instance",
)
# Where the scrape target has a label of the same name, Prometheus puts "exported_" before the exporter's.
_POD_LABELS = ("exported_pod", "pod_name", "pod")
_NAMESPACE_LABELS = ("exported_namespace", "pod_namespace", "namespace")
_GPU_LABELS = ("gpu", "device", "uuid", "modelname", "gpu_i_profile", "gpu_i_id")
LABELS = frozenset((*_HOST_LABELS, *_POD_LABELS, *_NAMESPACE_LABELS, *_GPU_LABELS, "hpc_job"))

_EXPORTER_POD = re.compile(r"dcgm-?exporter|nvidia-dcgm")
_CONTAINER_ID = re.compile(r"[0-9a-f]{12}")
_PORT = re.compile(r"(?<!:):\d+$")
_INDEX = re.compile(r"(?:nvidia)?(\d{1,4})(?:\.0)?", re.ASCII)
_PAIR = re.compile(r'"?([\w.]+)"?\s*[=:]\s*"((?:[^"\\]|\\.)*)"')
_MAX_WORKLOAD_CHARS = 128


class Source(NamedTuple):
    """The first four fields tell GPUs and MIG instances apart."""

    host: str
    gpu: int
    mig: str
    uuid: str
    workload: str
    model: str


def source_of(written: Mapping[str, str]) -> Source | None:
    """None for a series of no single GPU, such as an NVSwitch's or an average."""
    labels = {name.lower(): text for name, value in written.items() if (text := value.strip())}
    if not (index := _INDEX.fullmatch(_first(labels, ("gpu", "device")))):
        return None
    instance = labels.get("gpu_i_id", "").removesuffix(".0")
    return Source(
        _host(labels),
        int(index[1]),
        instance and f"{labels.get('gpu_i_profile', '')}/{instance}",
        labels.get("uuid", ""),
        _workload(labels)[:_MAX_WORKLOAD_CHARS],
        labels.get("modelname", ""),
    )


def parse_labels(text: str) -> dict[str, str]:
    """The labels in `NAME{a="b"}`, `{__name__="NAME", a="b"}` or a JSON object."""
    name, _, pairs = text.partition("{")
    return {"__name__": name.strip()} | dict(_PAIR.findall(pairs))


def _first(labels: Mapping[str, str], names: tuple[str, ...]) -> str:
    return next((labels[name] for name in names if name in labels), "")


def _host(labels: Mapping[str, str]) -> str:
    """An exporter in a container may give the container's name, which changes with each restart."""
    names = [_PORT.sub("", labels[name]) for name in _HOST_LABELS if name in labels]
    lasting = [name for name in names if not _EXPORTER_POD.search(name) and not _CONTAINER_ID.fullmatch(name)]
    return next((name for name in lasting if name != "localhost"), names[0] if names else "")


def _workload(labels: Mapping[str, str]) -> str:
    """Prometheus's `job` is the scrape job, and on a free GPU `pod` may be the exporter's own."""
    pod = _first(labels, _POD_LABELS)
    if pod and not _EXPORTER_POD.search(pod):
        return f"{_first(labels, _NAMESPACE_LABELS)}/{guess_owner(pod)}".removeprefix("/")
    return f"slurm/{labels['hpc_job'].removesuffix('.0')}" if "hpc_job" in labels else ""
