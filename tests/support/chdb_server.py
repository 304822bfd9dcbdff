"""chdb behind just enough of ClickHouse's native protocol for clickhouse-driver.

It puts the real driver, schema and current SQL together, which no server in Debian can. Blocks pass
through as chdb reads and writes them. It knows no users, and listens on loopback.

It also plays the clusters `one` and `two`, whose shards are all this one process: `two` shows each row
twice. chdb has no DDL queue and cannot write to a replicated table, so ON CLUSTER is parsed and dropped,
and Replicated engines become plain ones, unless it is given a ZooKeeper's port.

    python -m tests.support.chdb_server FOLDER PORT [ZOOKEEPER_PORT]
"""

import io
import json
import os
import re
import socketserver
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from clickhouse_driver.varint import make_varint

from tests.support.clickhouse import listens
from tests.support.fleet import free_port
from tests.support.waiting import until
from warpwatch_collector.store.database import literal

REVISION = 54429  # the first in which settings are text
BLOCK = b"\x00\x01\x00\x02\xff\xff\xff\xff\x00"  # no table name, and the usual block info
CLIENT_DATA, SERVER_DATA, EXCEPTION, PING, END = b"\x02" + BLOCK, b"\x01" + BLOCK, b"\x02", b"\x04", b"\x05"
LAST_BLOCK = CLIENT_DATA + b"\x00\x00"
COMMENT = r"(/\*.*?\*/ )?"  # It starts a user's query.
SHARD = """<shard><internal_replication>true</internal_replication>
  <replica><host>127.0.0.1</host><port>{port}</port></replica></shard>"""
CONFIG = f"""<clickhouse>
  <tcp_port>{{port}}</tcp_port><macros><shard>1</shard><replica>a</replica></macros>{{zookeeper}}
  <remote_servers><one>{SHARD}</one><two>{SHARD}{SHARD}</two></remote_servers>
  <storage_configuration><disks><backups><type>local</type><path>{{folder}}/backups/</path></backups></disks>
  </storage_configuration><backups><allowed_disk>backups</allowed_disk></backups>
</clickhouse>"""
ZOOKEEPER = "<zookeeper><node><host>127.0.0.1</host><port>{}</port></node></zookeeper>"


@contextmanager
def chdb_server(folder, *zookeeper_port):
    """Gives its URL, without a database."""
    port = free_port()
    command = [sys.executable, "-m", __name__, *map(str, (folder, port, *zookeeper_port))]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        try:
            until(lambda: listens(port) or process.poll(), "the chdb server")
            yield f"clickhouse://127.0.0.1:{port}"
        finally:
            process.kill()


def packed(*values):
    return b"".join(
        make_varint(each) if isinstance(each, int) else make_varint(len(each.encode())) + each.encode()
        for each in values
    )


def unpacked(stream, kinds):
    """A number for each "n", and a text for each "t"."""
    values = []
    for kind in kinds:
        number = shift = 0
        while (byte := stream.read(1)[0]) > 127:
            number, shift = number | (byte & 127) << shift, shift + 7
        number |= byte << shift
        values.append(stream.read(number).decode() if kind == "t" else number)
    return values


def blocks(native, columns):
    """Each opens with its counts of columns and of rows, and then its first column's name and type."""
    count, (name, kind) = re.escape(packed(len(columns))), columns[0]
    opening = count + rb"[\x80-\xff]*[\x00-\x7f]" + re.escape(packed(name)) + b".{1,2}" + kind[:3].encode()
    return filter(None, re.split(b"(?=" + opening + b")", native, flags=re.DOTALL))


class Session(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True
    connection_settings = chdb = None

    def handle(self):
        with suppress(IndexError, OSError):  # the client has gone
            self.database = unpacked(self.rfile, "ntnnnttt")[5] or "default"
            self.wfile.write(packed(0, "chdb", 1, 1, REVISION, "UTC", "chdb", 1))
            while packet := self.rfile.read(1):
                self.wfile.write(PING if packet == PING else self.answer())
        if self.chdb:
            self.chdb.close()

    def answer(self):
        query, settings = io.BytesIO(self.up_to_last_block()), {}
        unpacked(query, "tntttntttnnntn")  # its id, and who the client is
        while name := unpacked(query, "t")[0]:
            settings[name] = unpacked(query, "nt")[1]
        settings.pop("prefer_localhost_replica", None)
        try:
            self.connect(settings)
            return self.run(unpacked(query, "nnt")[2].strip()) + END
        except self.server.errors as error:
            return EXCEPTION + bytes(4) + packed("DB::Exception", str(error), "", 0)

    def connect(self, settings):
        if settings != self.connection_settings:
            if self.chdb:
                self.chdb.close()
            self.chdb, self.connection_settings = self.server.connect(), None
            self.chdb.query(f"USE {self.database}")
            if settings:
                self.chdb.query("SET " + ", ".join(f"{name} = {literal(v)}" for name, v in settings.items()))
            self.connection_settings = settings

    def run(self, sql):
        if insert := re.fullmatch(r"(INSERT INTO (\w+) \((.*)\)) VALUES", sql):
            self.wfile.write(self.header(self.columns(f"SELECT {insert[3]} FROM {insert[2]}")))
            native = self.up_to_last_block().replace(CLIENT_DATA, b"")
            with open(os.memfd_create("rows"), "wb") as file:
                file.write(native)
                file.flush()
                self.chdb.query(f"{insert[1]} FROM INFILE '/proc/self/fd/{file.fileno()}' FORMAT Native")
            return b""
        if not re.match(COMMENT + r"(SELECT|WITH|SHOW|DESCRIBE|EXPLAIN|CHECK|\()", sql):
            self.chdb.query(self.alone(sql))
            return b""
        native, columns = self.chdb.query(sql, "Native").bytes(), self.columns(sql)
        return self.header(columns) + b"".join(SERVER_DATA + block for block in blocks(native, columns))

    def alone(self, sql):
        if " ON CLUSTER " in sql:
            self.chdb.query(f"SELECT formatQuery({literal(sql)})")
        if not self.server.replicates:
            sql = re.sub(r"Replicated(\w+)\('[^']*', '[^']*'(, )?", r"\1(", sql)
        return re.sub(r" ON CLUSTER '\w+'", "", sql)

    def columns(self, sql):
        if re.match(COMMENT + "(SELECT|WITH)", sql):
            return [
                row[:2]
                for row in json.loads(self.chdb.query(f"DESCRIBE ({sql})", "JSONCompact").bytes())["data"]
            ]
        return [
            (c["name"], c["type"]) for c in json.loads(self.chdb.query(sql, "JSONCompact").bytes())["meta"]
        ]

    def header(self, columns):
        return SERVER_DATA + packed(len(columns), 0, *(text for column in columns for text in column))

    def up_to_last_block(self):
        data = bytearray()
        while not data.endswith(LAST_BLOCK):
            if not (more := self.rfile.read1(2**20)):
                raise ConnectionError
            data += more
        return bytes(data[: -len(LAST_BLOCK)])


def serve(folder, port, zookeeper_port=None, host="127.0.0.1"):
    import chdb

    Path(folder).mkdir(exist_ok=True)
    zookeeper = ZOOKEEPER.format(zookeeper_port) if zookeeper_port else ""
    (config := Path(folder, "config.xml")).write_text(
        CONFIG.format(port=port, zookeeper=zookeeper, folder=folder)
    )
    address = f"{folder}/data?config-file={config}"
    anchor = chdb.connect(address)
    with socketserver.ThreadingTCPServer((host, int(port)), Session) as server:
        server.connect, server.errors = lambda: chdb.connect(address), (RuntimeError, chdb.ChdbError)
        server.replicates, server.anchor, server.daemon_threads = bool(zookeeper), anchor, True
        server.serve_forever()


if __name__ == "__main__":
    serve(*sys.argv[1:])
