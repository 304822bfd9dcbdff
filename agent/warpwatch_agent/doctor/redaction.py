"""Keeps secrets out of the report.

Settings and the policy pass through a list of what is safe, so a new key is left out until it is listed.
The checks' messages can quote other programs, so every secret that is known here is also removed from them.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from warpwatch_agent.capture.policy import Policy
from warpwatch_agent.identity import Identity
from warpwatch_agent.settings import AgentSettings
from warpwatch_runtime.errors import WarpwatchError

LEFT_OUT = "(left out)"
# Keys whose text is safe. Numbers and switches always are.
_SAFE_SETTINGS = {"collector", "state", "name", "metrics", "policy", "run_dir"}
_SAFE_POLICY = {
    *("tools", "workloads", "users", "safe_to_attach", "late_attach", "late_attach_with_seccomp"),
    *("kernels", "nvtx_range", "clock_control", "user", "every", "cron", "tool", "workload", "job", "preset"),
}
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASS|KEY|JOIN|CREDENTIAL|AUTH", re.IGNORECASE)
# Shorter values, such as "true" or "root", are also ordinary words of the messages.
_MIN_LENGTH, _MIN_LENGTH_IF_NAMED_SECRET = 8, 4
_VERSION = re.compile(r"\d+(\.\d+)+")
_CREDENTIALS = re.compile(
    r"(?<=://)\S+(?=@)"  # before a URL's host
    r"|[^\s:/@]+:[^\s/]+(?=@)"  # before a bare host
    r"|(?<=\?)[\w.-]+=\S+"  # a URL's query
    r"|ww1_\S+"  # one of warpwatch's tokens
    r"|-----BEGIN .*?(?:-----END [A-Z ]*-----|\Z)",
    re.DOTALL,
)


def safe_settings(settings: AgentSettings) -> Any:
    table = asdict(settings)
    # An address takes no password, but people do write one there.
    for key in ("collector", "metrics"):
        table[key] = table[key] and re.sub(r".*@", f"{LEFT_OUT}@", table[key], flags=re.DOTALL)
    return _only_safe(table | {"labels": dict.fromkeys(settings.labels, LEFT_OUT)}, _SAFE_SETTINGS)


def safe_policy(policy: Policy) -> Any:
    table = _only_safe(asdict(policy), _SAFE_POLICY)
    for name, job in policy.jobs.items():
        table["jobs"][name]["command"][0] = job.command[0].split()[0]
        table["jobs"][name]["environment"] = dict.fromkeys(job.environment, LEFT_OUT)
    return table


def known_secrets(settings: AgentSettings, policy: Policy) -> list[str]:
    """The longest first, since one may contain another."""
    secrets = {settings.join or "", *_secret_values(os.environ), settings.collector.rpartition("@")[0]}
    for job in policy.jobs.values():
        secrets.update(_secret_values(job.environment))
    with suppress(WarpwatchError, OSError):
        if identity := Identity.load(settings.state):
            secrets.update(str(identity.key).splitlines())
    return sorted(filter(None, secrets), key=len, reverse=True)


def without_secrets(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "\0")  # with no space, so that the rest of a URL around it still matches
    return _CREDENTIALS.sub("\0", text).replace("\0", LEFT_OUT)


def _only_safe(value: Any, safe_keys: set[str], key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _only_safe(item, safe_keys, name) for name, item in value.items()}
    if isinstance(value, tuple):
        return [_only_safe(item, safe_keys, key) for item in value]
    if isinstance(value, str | Path):
        return without_secrets(str(value), ()) if key in safe_keys else LEFT_OUT
    return value


def _secret_values(environment: Mapping[str, str]) -> Iterator[str]:
    """Any variable may hold a secret, unless its value is a file's path or a version."""
    for name, value in environment.items():
        if _SECRET_NAME.search(name):
            is_secret = len(value) >= _MIN_LENGTH_IF_NAMED_SECRET
        else:
            is_plain = (value.startswith("/") and os.path.exists(value)) or _VERSION.fullmatch(value)
            is_secret = len(value) >= _MIN_LENGTH and not is_plain
        if is_secret:
            yield value
            yield from (line for line in value.splitlines() if len(line) >= _MIN_LENGTH)
