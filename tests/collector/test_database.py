"""One contract for both connections, in SQL that even an old server has."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from uuid import uuid4

import pyarrow as pa
import pytest

from tests.support.clickhouse import ClickHouseServer
from tests.support.waiting import until
from warpwatch_collector.query.user_sql import UserSql, _marked
from warpwatch_collector.store.database import QueryError, literal
from warpwatch_collector.store.embedded import EmbeddedDatabase
from warpwatch_collector.store.server import ServerDatabase


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ClickHouseServer(tmp_path_factory.mktemp("clickhouse")) as server:
        yield server


@pytest.fixture(scope="module", params=["embedded", "server"])
def database(request, tmp_path_factory):
    if request.param == "server":
        database = ServerDatabase(request.getfixturevalue("server").url)
    else:
        database = EmbeddedDatabase(tmp_path_factory.mktemp("store"))
    with closing(database):
        database.execute(
            "CREATE TABLE t (name String, n Nullable(Int64), more Nullable(Int64)) "
            "ENGINE = MergeTree ORDER BY name"
        )
        yield database


def test_text_and_nulls_go_in_and_come_out(database):
    name = "a'\\\t%(x)s {y} ü"
    database.insert("t", pa.table({"name": [name, "b"], "n": pa.array([None, -(2**48)], pa.int64())}))
    assert database.select("SELECT * FROM t ORDER BY name").to_pydict() == {
        "name": [name, "b"],
        "n": [None, -(2**48)],
        "more": [None, None],
    }
    result = database.select_limited(f"SELECT n, [1.5] AS a FROM t WHERE name = {literal(name)}", {})
    assert (result.columns, result.rows) == (["n", "a"], [[None, [1.5]]])


def test_a_result_as_text_keeps_every_digit(database):
    values = "toDecimal128('12345678901234567890.123456789', 9), -1 / 0, [9007199254740993], ['1'], toDate(1)"
    result = database.select_text(f"SELECT {values}", {})
    assert result.rows == [
        ["12345678901234567890.123456789", "-inf", "[9007199254740993]", '["1"]', "1970-01-02"]
    ]
    assert result.types[:3] == ["Decimal(38, 9)", "Float64", "Array(UInt64)"]


def test_an_empty_result_keeps_its_types(database):
    assert database.select("SELECT name, n FROM t WHERE 0 = 1").schema.types == [pa.string(), pa.int64()]


def test_errors_name_their_cause_and_leave_the_connection_usable(database):
    with pytest.raises(QueryError, match="nowhere"):
        database.insert("nowhere", pa.table({"n": [1]}))
    with pytest.raises(QueryError, match=r"(?i)read-?only"):
        database.select_limited("DROP TABLE t", {})
    with pytest.raises(QueryError, match="Limit for result exceeded"):
        database.select_limited("SELECT name FROM system.functions", {"max_result_rows": 10})
    database.execute("TRUNCATE TABLE t")


def test_a_users_query_can_be_stopped_from_another_thread(database):
    id, slow = uuid4(), "SELECT sum(sipHash64(toString(number))) FROM system.numbers"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(database.select_limited, _marked(slow, id), {"max_execution_time": 60})
        until(lambda: UserSql(database).stop(id) or running.done())
    assert re.search("cancelled|killed in pending state", str(running.exception()))
