"""Words for a mistake on the command line. click would write a range as `0<x<=3600`."""

import click


def explain(error: click.UsageError) -> str:
    parameter = error.param if isinstance(error, click.BadParameter) else None
    if not (parameter and "is not in the range" in error.message):
        return error.format_message()
    kind = parameter.type
    if not isinstance(kind, click.IntRange | click.FloatRange):
        return error.format_message()
    bounds = {
        "more than" if kind.min_open else "at least": kind.min,
        "less than" if kind.max_open else "at most": kind.max,
    }
    rule = " and ".join(f"{words} {bound:,}" for words, bound in bounds.items() if bound is not None)
    return f"{max(parameter.opts, key=len)} must be {rule}."
