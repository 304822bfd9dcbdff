"""Completes the abbreviated id of a capture."""

from warpwatch_collector.store.database import Database, literal
from warpwatch_proto.limits import wire_text
from warpwatch_runtime.errors import InputError

_LISTED = 5


def complete_id(database: Database, ids_sql: str, given: str) -> str:
    """The one id that starts with `given`, in the column `id` of a query. With none, it is `given` itself."""
    rows = database.select(f"""
        SELECT DISTINCT id FROM ({ids_sql}) WHERE startsWith(id, {literal(wire_text(given))})
        ORDER BY id LIMIT {_LISTED + 1}""")
    return only_id(given, rows["id"].to_pylist())


def only_id(given: str, ids: list[str]) -> str:
    """Choose among the `ids` that start with `given`."""
    if not (given and ids) or given in ids:
        return given
    if len(ids) > 1:
        listed = ", ".join(ids[:_LISTED]) + (" and more" if len(ids) > _LISTED else "")
        raise InputError(f"The id {given!r} is ambiguous: it is the start of {listed}. Give more of it.")
    return ids[0]
