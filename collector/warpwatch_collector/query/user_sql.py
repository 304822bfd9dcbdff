"""Runs SQL that a person wrote, so that it reads the collector's tables and does nothing else.

`readonly=1` is not enough: under it a query still reads files, writes them and opens connections.
So ClickHouse first parses the text without running it, and every name in that tree must be allowed.
"""

import logging
import re
from collections.abc import Iterator
from functools import cached_property
from uuid import UUID

from warpwatch_collector.store.database import Database, QueryError, literal
from warpwatch_proto.api.fleet import Rows
from warpwatch_runtime.errors import InputError, WarpwatchError

log = logging.getLogger(__name__)

MAX_SQL_CHARS = 32_000
LIMITS = {
    "max_execution_time": 30,
    "max_memory_usage": 2**30,
    "max_result_rows": 1_000_000,
    "max_result_bytes": 2**28,
    "max_threads": 2,
}

# Functions are allowed by category, so that a new category in a later ClickHouse is refused.
_PURE_CATEGORIES = re.compile(
    r"Aggregate Functions|Arithmetic|Arrays|Bit(map)?|Comparison|Conditional|Dates and Times|Distance"
    r"|Encoding|Hash|IP Address|JSON|Logical|Map|Mathematical|Null|Random Number|Rounding|String.*"
    r"|Time (Series|Window)|Tuple|Type Conversion|URL|UUID"
)
_PURE_OTHERS = re.compile(
    r"bar|casewithexpression|currentdatabase|currentuser|formatreadable\w+|identity|ignore|materialize"
    r"|parsereadablesize\w*|throwif|totypename|transform|version"
)
_GENERATORS = frozenset({"numbers", "numbers_mt", "zeros", "values", "generate_series", "generateseries"})
_ABOUT_TABLES = re.compile(r"SHOW TABLES|DESCRIBE TABLE \w+")
_ISO_TIME = re.compile(r"Cannot convert string '(\d{4}-\d\d-\d\d)T([\d:.]+)[^']*' to type DateTime")
_NODE = re.compile(r" *(?P<kind>\w+)(?: (?P<name>.*?))?(?: \(alias .*\))?(?: \(children \d+\))?")


class UserSql:
    def __init__(self, database: Database) -> None:
        self._database = database

    def run(
        self,
        sql: str,
        memory_bytes: int = LIMITS["max_memory_usage"],
        *,
        as_text: bool = False,
        id: UUID | None = None,
    ) -> Rows:
        """With an `id`, another thread can `stop` the query."""
        if len(sql) > MAX_SQL_CHARS:
            raise InputError(f"The query is longer than {MAX_SQL_CHARS} characters.")
        try:
            # ClickHouse reformats the text, so from here on it is one statement with balanced brackets.
            statement = self._database.select(f"SELECT formatQuerySingleLine({literal(sql)}) AS q")["q"][
                0
            ].as_py()
            if not _ABOUT_TABLES.fullmatch(statement):
                self._check(statement)
            select = self._database.select_text if as_text else self._database.select_limited
            return select(_marked(statement, id), LIMITS | {"max_memory_usage": memory_bytes})
        except QueryError as error:
            if iso := _ISO_TIME.search(str(error)):
                raise InputError(
                    f"A time in SQL has no T or zone. Write '{iso[1]} {iso[2]}', which is read as UTC."
                ) from error
            raise InputError(str(error).partition(": In scope SELECT formatQuery")[0]) from error

    def stop(self, id: UUID) -> None:
        """Make `run` fail soon. It has no effect on a query that ClickHouse has not started yet."""
        try:
            self._database.execute(f"KILL QUERY WHERE startsWith(query, {literal(_marked('', id))}) ASYNC")
        except WarpwatchError as error:  # The query still ends at its time limit.
            log.debug("Cannot stop an abandoned query: %s", error)

    def _check(self, statement: str) -> None:
        try:  # Only a plain SELECT parses as a subquery. INTO OUTFILE, FORMAT and writes do not.
            tree = self._database.select(f"EXPLAIN AST SELECT * FROM ({statement})").column(0).to_pylist()
        except QueryError as error:
            raise InputError(
                "Queries are read-only: one SELECT with no FORMAT or INTO OUTFILE, SHOW TABLES or DESCRIBE."
            ) from error
        for what in self._forbidden(tree):
            raise InputError(f"{what} is not allowed: a query may only read warpwatch's own tables.")

    def _forbidden(self, tree: list[str]) -> Iterator[str]:
        databases = self._database.select("SELECT name FROM system.databases")["name"].to_pylist()
        elsewhere = tuple(f"{name}." for name in databases if name != self._database.name)
        above = ""
        for node in filter(None, map(_NODE.fullmatch, tree)):
            kind, name = node["kind"], node["name"] or ""
            if kind == "Set":
                yield "SETTINGS"
            elif kind == "ColumnsApplyTransformer":  # The tree does not show which function is applied.
                yield "APPLY"
            elif kind == "Function" and above == "TableExpression" and name.lower() not in _GENERATORS:
                yield f"The table function {name}"
            elif kind in ("Function", "Identifier") and name.lower() in self._impure:
                # A bare name can be a function too, as in arrayMap(file, paths).
                yield f"The function {name}"
            elif kind in ("TableIdentifier", "Identifier") and name.startswith(elsewhere):
                yield f"The table {name}"
            above = kind

    @cached_property
    def _impure(self) -> frozenset[str]:
        functions = self._database.select(
            "SELECT name, alias_to, categories FROM system.functions"
        ).to_pylist()
        pure = {
            function["name"]
            for function in functions
            if _PURE_CATEGORIES.fullmatch(function["categories"])
            or _PURE_OTHERS.fullmatch(function["name"].lower())
        }
        pure |= {function["name"] for function in functions if function["alias_to"] in pure}
        tables = self._database.select("SELECT name FROM system.table_functions")["name"].to_pylist()
        impure = {function["name"] for function in functions} - pure
        # These are likelier to be a column or an alias, and harmless outside FROM.
        ordinary = {"cluster", "hostname", "input", "revision", "tid", "uptime", "uuid"}
        return frozenset(name.lower() for name in impure | (set(tables) - pure)) - _GENERATORS - ordinary


def _marked(statement: str, id: UUID | None) -> str:
    """chdb lets no caller choose a query's id, so a comment carries it."""
    return f"/* {id} */ {statement}" if id else statement
