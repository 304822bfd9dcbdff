"""Finds a process's container and pod in the files that runtimes keep, with no call to a daemon."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

_MAX_FILE_BYTES = 4 * 2**20
_CONTAINER_ID = re.compile(r"[/-]([0-9a-f]{64})(?=\.scope|/|$)", re.MULTILINE)
_POD_UID = re.compile(r"pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})")
_DOCKER_CONFIG = "var/lib/docker/containers/{}/config.v2.json"
_OCI_CONFIGS = (
    "run/containerd/io.containerd.runtime.v2.task/k8s.io/{}/config.json",
    "run/k3s/containerd/io.containerd.runtime.v2.task/k8s.io/{}/config.json",
    "run/containers/storage/overlay-containers/{}/userdata/config.json",
)


@dataclass(frozen=True)
class Container:
    name: str = ""  # its short id, where the runtime gives no name
    image: str = ""
    service: str = ""  # Compose's project and service
    pod: str = ""
    namespace: str = ""


def find_container(cgroups: str, root: Path) -> Container:
    """The container named in the text of `/proc/PID/cgroup`; an empty one if there is none."""
    ids = _CONTAINER_ID.findall(cgroups)
    if not ids:
        return Container()
    container = _from_docker(ids[-1], root) or _from_oci(ids[-1], root) or Container()
    container = replace(container, name=container.name or ids[-1][:12])
    if not container.pod and (uid := _POD_UID.search(cgroups)):
        # The kubelet names a pod's log folder NAMESPACE_POD_UID, whatever the runtime.
        for folder in (root / "var/log/pods").glob(f"*_*_{uid[1].replace('_', '-')}"):
            namespace, pod = folder.name.split("_")[:2]
            return replace(container, namespace=namespace, pod=pod)
    return container


def _from_docker(container_id: str, root: Path) -> Container | None:
    state = _load(root / _DOCKER_CONFIG.format(container_id))
    if not state:
        return None
    config = _table(state, "Config")
    labels = _table(config, "Labels")
    compose = (_first(labels, f"com.docker.compose.{part}") for part in ("project", "service"))
    return Container(
        name=_first(labels, "io.kubernetes.container.name") or _first(state, "Name").lstrip("/"),
        image=_first(config, "Image"),
        service="/".join(filter(None, compose)),
        pod=_first(labels, "io.kubernetes.pod.name"),
        namespace=_first(labels, "io.kubernetes.pod.namespace"),
    )


def _from_oci(container_id: str, root: Path) -> Container | None:
    for pattern in _OCI_CONFIGS:
        if notes := _table(_load(root / pattern.format(container_id)), "annotations"):
            return Container(  # containerd's key, then CRI-O's
                name=_first(notes, "io.kubernetes.cri.container-name", "io.kubernetes.container.name"),
                image=_first(notes, "io.kubernetes.cri.image-name", "io.kubernetes.cri-o.ImageName"),
                pod=_first(notes, "io.kubernetes.cri.sandbox-name", "io.kubernetes.pod.name"),
                namespace=_first(notes, "io.kubernetes.cri.sandbox-namespace", "io.kubernetes.pod.namespace"),
            )
    return None


def _load(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return json.loads(file.read(_MAX_FILE_BYTES))
    except (OSError, ValueError, RecursionError):
        return None


def _table(parent: Any, key: str) -> dict[str, Any]:
    value = parent.get(key) if isinstance(parent, dict) else None
    return value if isinstance(value, dict) else {}


def _first(table: Any, *keys: str) -> str:
    values = map(table.get, keys) if isinstance(table, dict) else ()
    return next((value.encode(errors="replace").decode() for value in values if isinstance(value, str)), "")
