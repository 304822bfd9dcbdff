"""One file that describes a host, for its owner to attach to a bug report."""

import json
import os
import platform
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from warpwatch_agent.capture.policy import PolicyFile
from warpwatch_agent.doctor import redaction, sensors
from warpwatch_agent.doctor.check import Check
from warpwatch_agent.doctor.jetpack import jetpack_of
from warpwatch_agent.settings import AgentSettings
from warpwatch_agent.sources.jetson.board import is_jetson
from warpwatch_proto import VERSION
from warpwatch_runtime.errors import WarpwatchError

FORMAT = 1
_PACKAGES = (
    *("cuda-bindings", "nvidia-cuda-cupti", "nvidia-cuda-cupti-cu12", "nvidia-ml-py"),
    *("grpcio", "numpy", "protobuf", "py-spy", "pystack"),
)
_INVALID_POLICY = (
    "The policy is not accepted. The reason may quote the file, so only doctor's own output has it."
)


def write_report(
    path: Path, settings: AgentSettings, checks: Sequence[Check], root: Path = Path("/")
) -> None:
    text = json.dumps(_report(settings, checks, root), indent=2) + "\n"
    try:
        path.write_text(text)
    except OSError as error:
        raise WarpwatchError(f"Cannot write the report to {path}: {error.strerror}.") from error


def _report(settings: AgentSettings, checks: Sequence[Check], root: Path) -> dict[str, object]:
    policy_file = PolicyFile(settings.state, settings.policy)
    secrets = redaction.known_secrets(settings, policy_file.policy)

    def detail(check: Check) -> str:
        if (check.name, check.status) == ("policy", "problem"):
            return _INVALID_POLICY
        return redaction.without_secrets(check.detail, secrets)

    facts, samples = sensors.samples(root)
    if jetpack := jetpack_of(facts.get("l4t", "")):
        facts["jetpack"] = jetpack.name
    return {
        "format": FORMAT,
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        "as_root": os.geteuid() == 0,
        "versions": _versions(root),
        "hardware": facts,
        "checks": [
            {"check": check.name, "status": check.status, "detail": detail(check)} for check in checks
        ],
        "samples": samples,
        "files": sensors.sensor_files(root),
        "tegrastats": sensors.tegrastats_line(root) if is_jetson(root) else None,
        "settings": redaction.safe_settings(settings),
        "policy": None if policy_file.problem else redaction.safe_policy(policy_file.policy),
    }


def _versions(root: Path) -> dict[str, object]:
    system = ""
    with suppress(OSError):
        system = platform.freedesktop_os_release().get("PRETTY_NAME", "")
    packages = {}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            packages[name] = metadata.version(name)
    return {
        "warpwatch": VERSION,
        "python": platform.python_version(),
        "system": system,
        "kernel": platform.release(),
        "machine": platform.machine(),
        "libc": " ".join(platform.libc_ver()),
        "cuda_toolkits": sorted(folder.name for folder in root.glob("usr/local/cuda-*")),
        "packages": packages,
    }
