"""Says in sentences what is wrong with a request. Pydantic's own messages are written for programmers."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from warpwatch_runtime.duration import duration

Mistake = Mapping[str, Any]  # one of pydantic's error details

_MISTAKES_TOLD = 3
_NAME_CHARS = 60
# The fields that a page or a flag calls something else. Programs still find the field's name in the sentence.
_SUBJECTS = {
    "seconds": "The number of seconds",
    "name": "The name",
    "every_s": "The interval (every_s)",
    "jitter_s": "The jitter (jitter_s)",
    "selector": "The labels (selector)",
    "queue_s": "The time in the queue (queue_s)",
    "ttl_s": "The lifetime (ttl_s)",
    "max_hosts": "The number of hosts (max_hosts)",
}
# By the start of pydantic's type of error. The first that fits is taken.
_RULES = {
    "missing": "is missing",
    "greater_than_equal": "must be at least {ge}",
    "greater_than": "must be more than {gt}",
    "less_than_equal": "must be at most {le}",
    "less_than": "must be less than {lt}",
    "string_too_short": "must have at least {min_length} characters",
    "string_too_long": "must have at most {max_length} characters",
    "string_unicode": "holds a character that is not valid Unicode",
    "string_type": "must be text",
    "too_short": "must have at least {min_length} entries",
    "too_long": "must have at most {max_length} entries",
    "literal_error": "must be {expected}",
    "enum": "must be {expected}",
    "int_parsing_size": "is too large",
    "int_": "must be a whole number",
    "float_": "must be a number",
    "finite_number": "must be a number",
    "bool_": "must be true or false",
    "date": "must be a time such as 2026-01-31T09:00:00Z",
    "list_": "must be a list",
    "dict_": "must be a JSON object",
    "model_": "must be a JSON object",
}


def explain(mistakes: Iterable[Mistake], body: object) -> str:
    """One sentence for each field. A field that takes several types has a mistake for each of them."""
    by_field: dict[tuple[object, ...], Mistake] = {}
    for mistake in mistakes:
        by_field.setdefault(tuple(mistake["loc"][:2]), mistake)
    return " ".join(_sentence(mistake, body) for mistake in list(by_field.values())[:_MISTAKES_TOLD])


def _sentence(mistake: Mistake, body: object) -> str:
    kind, place = mistake["type"], mistake["loc"]
    if kind == "json_invalid":
        return "The request's body is not valid JSON."
    if kind == "value_error":  # A validator of ours wrote this one.
        return str(mistake["ctx"]["error"]).rstrip(".") + "."
    if len(place) < 2:
        return f"The request's {place[0]} {_rule(mistake, in_seconds=False)}."
    name = str(place[1])
    if kind == "extra_forbidden":
        return f"This request takes no {name[:_NAME_CHARS]!r}. Check its spelling."
    is_entry = len(place) > 2 and isinstance(body, dict) and mistake["input"] is not body.get(name)
    entry = "Each label (selector)" if name == "selector" else f"Each entry of {name}"
    subject = entry if is_entry else _SUBJECTS.get(name, f"The value of {name}")
    return f"{subject} {_rule(mistake, in_seconds=name.endswith('_s'))}."


def _rule(mistake: Mistake, in_seconds: bool) -> str:
    kind, limits = mistake["type"], mistake.get("ctx", {})
    if limits.get("min_length") == 1:
        return "must not be empty"
    if words := re.fullmatch(r"\^\(((?:\w+(?::\.\+)?\|?)+)\)\$", limits.get("pattern", "")):
        return "must be one of: " + words[1].replace(".+", "NAME").replace("|", ", ")
    rule = next((rule for start, rule in _RULES.items() if kind.startswith(start)), "has the wrong form")
    return rule.format_map({name: _limit(value, in_seconds) for name, value in limits.items()})


def _limit(value: object, in_seconds: bool) -> str:
    if not isinstance(value, int | float):
        return str(value)
    if in_seconds:
        return "1 second" if value == 1 else duration(value, "s", rough=True)
    return f"{int(value) if value == int(value) else value:,}"
