"""How the agent talks with the processes that work for it with a workload's rights.

A message is one line of JSON with a `kind`. The agent sends one `capture`. The other side answers with
`opened`, `closed` and `file` messages, and ends with `done` or `failed`. A `file` is followed by its `size`
bytes, so the agent never opens a path that another user controls. The agent calls a capture off by
closing its end, which is also what its death looks like.

Before it starts a program, a sidecar may connect only to send one `ask`. It gets one `answer`, or none.

A program may outlive an upgrade of the agent: fields can be added, and both sides ignore unknown ones.
"""

import json
from typing import Any

VERSION = 1
MAX_LINE_BYTES = 2**16

Message = dict[str, Any]


def encode(kind: str, **fields: object) -> bytes:
    return json.dumps({"kind": kind, **fields}).encode() + b"\n"


def decode(line: bytes) -> Message:
    """Raises `ValueError` for anything but a message."""
    try:
        message = json.loads(line)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if not isinstance(message, dict) or not isinstance(message.get("kind"), str):
        raise ValueError("not a message")
    return message
