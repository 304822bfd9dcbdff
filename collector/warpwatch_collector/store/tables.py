"""How a table is declared, so that one declaration gives its DDL and can be held against the live one."""

from collections.abc import Mapping
from dataclasses import dataclass

TEXT = "LowCardinality(String)"
TIME = "DateTime64(3, 'UTC')"

_WIDE_PART_BYTES = 64 * 2**20  # before compression
_SETTINGS = (
    "fsync_after_insert = 1",  # an ack promises that the rows outlive a power cut
    "fsync_part_directory = 1",
    "min_rows_to_fsync_after_merge = 1",  # and so must the part that replaces theirs
    "old_parts_lifetime = 30",  # an insert a second leaves many dead parts
    "cleanup_delay_period = 5",
    "max_cleanup_delay_period = 15",
)


@dataclass(frozen=True)
class Column:
    type: str
    codec: str = "ZSTD(1)"

    def __str__(self) -> str:
        return f"{self.type} CODEC({self.codec})"


@dataclass(frozen=True)
class Table:
    """A table in which a row replaces an earlier one with the same key. Read it with FINAL."""

    name: str
    columns: Mapping[str, Column]
    key: tuple[str, ...]
    version: str = ""  # the column whose highest value wins; without one, the last insert does
    partition: str = "tuple()"
    indexes: tuple[str, ...] = ()
    granule_rows: int = 8192
    merge_parts: int = 12  # up to so many await a merge: the more, the fewer times a row is written

    def definition(self, engine: str) -> str:
        columns = [f"{name} {column}" for name, column in self.columns.items()]
        return f"""
            ({", ".join([*columns, *self.indexes])})
            ENGINE = {engine}
            PARTITION BY {self.partition} ORDER BY ({", ".join(self.key)})
            SETTINGS index_granularity = {self.granule_rows}, {self.merging()}, {", ".join(_SETTINGS)}"""

    def merging(self) -> str:
        """The settings that decide what its merges cost.

        A wide part is two files a column, each to be synced, so no insert should be large enough for one.
        But only a merge into one can go column by column, where any other holds a granule of every part.
        """
        return (
            f"merge_selector_base = {self.merge_parts}, min_bytes_for_wide_part = {_WIDE_PART_BYTES}, "
            "vertical_merge_algorithm_min_rows_to_activate = 1"
        )
