"""What the host's sensors say, for the report: each file as it is, and what the agent makes of them."""

import re
import subprocess
import threading
import time
from pathlib import Path

from warpwatch_agent.doctor.host import readings
from warpwatch_agent.sources.infiniband import COUNTERS
from warpwatch_agent.sources.jetson.board import SENSOR_FILES
from warpwatch_agent.sources.jetson.source import NVMAP_CLIENTS, TEGRASTATS
from warpwatch_proto.catalog import PROCESS

_FILES = (
    *SENSOR_FILES,
    NVMAP_CLIENTS,
    "proc/driver/nvidia/version",
    "proc/driver/nvidia/params",
    "proc/sys/kernel/perf_event_paranoid",
    "proc/sys/kernel/yama/ptrace_scope",
    "sys/class/infiniband/*/ports/*/state",
    *(f"sys/class/infiniband/*/ports/*/counters/{name}" for name in COUNTERS),
)
MAX_FILES = 512
MAX_FILE_BYTES = 4096
_READ_TIMEOUT_S = 5
_TEGRASTATS_S = 1
# A row of nvmap's list is a kind of client, a process's name, a pid and a size.
_PROCESS_NAME = re.compile(r"^(?!CLIENT |total )(\S*).*?( +\d+ +\d+K *)?$", re.MULTILINE)


def sensor_files(root: Path, timeout_s: float = _READ_TIMEOUT_S) -> dict[str, str]:
    """Each file has a thread, because a read can hang with the GPU or the I2C bus."""
    paths = [path for pattern in _FILES for path in sorted(root.glob(pattern))][:MAX_FILES]
    texts = dict.fromkeys(paths, f"(no answer in {timeout_s:g} s)")

    def read(path: Path) -> None:
        try:
            with path.open("rb", buffering=0) as file:
                text = (file.read(MAX_FILE_BYTES) or b"").decode(errors="replace").replace("\0", " ").strip()
        except OSError as error:
            texts[path] = f"({error.strerror})"
        else:
            texts[path] = _PROCESS_NAME.sub(r"\1 NAME\2", text) if path == root / NVMAP_CLIENTS else text

    threads = [threading.Thread(target=read, args=(path,), daemon=True) for path in paths]
    for thread in threads:
        thread.start()
    deadline_s = time.monotonic() + timeout_s
    for thread in threads:
        thread.join(max(deadline_s - time.monotonic(), 0))
    return {f"/{path.relative_to(root)}": text for path, text in texts.items()}


def tegrastats_line(root: Path) -> str:
    command = [str(root / TEGRASTATS), "--interval", "200"]
    try:
        output = subprocess.run(command, capture_output=True, timeout=_TEGRASTATS_S).stdout
    except subprocess.TimeoutExpired as ended:  # as it should, since it never ends by itself
        output = ended.stdout or b""
    except OSError as error:
        return f"({error.strerror})"
    return output[:MAX_FILE_BYTES].decode(errors="replace").partition("\n")[0]


def samples(root: Path) -> tuple[dict[str, str], list[dict[str, object]]]:
    """The sources' facts and samples, less processes, workloads' names and serial numbers."""
    found = list(readings(root))
    return {name: fact for reading in found for name, fact in reading.facts.items()}, [
        {
            "scope": sample.scope.name,
            "subject": " ".join(filter(None, (s.model, s.mig, s.name, s.power_mode))),
            "values": dict(sample.values),
        }
        for reading in found
        for sample in reading.samples
        if sample.scope is not PROCESS and (s := sample.subject)
    ]
