import csv
import io
import json
import re
import socket
from datetime import timedelta

import httpx
import pytest

from tests.support.command import warpwatch
from tests.support.fleet import CollectorProcess, free_port
from tests.support.waiting import until
from warpwatch.main import COMMANDS

HOSTILE = "=cmd|'[red]<b>\"\x1b[2J"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "log.csv"
    with path.open("w") as file:
        csv.writer(file).writerows(
            [
                ("time", "host", "gpu", "workload", "util_pct"),
                ("2026-01-01T00:00:00Z", "edge-1", 0, HOSTILE, 40),
            ]
        )
    return path


@pytest.fixture(scope="module")
def collector(tmp_path_factory, log):
    with CollectorProcess(tmp_path_factory.mktemp("collector")) as collector:
        assert (
            replay(collector, log, collector.folder / "state", "--join", collector.token("agent")).returncode
            == 0
        )
        yield collector


def replay(collector, log, state, *flags):
    return warpwatch("agent", "--collector", collector.grpc, "--state", state, "--replay", log, *flags)


def refused(result, status, cause):
    said = [line for line in result.stderr.splitlines() if " INFO " not in line]
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    assert cause in said[0] and len(said) <= 2, result.stderr


def test_names_stay_text_in_every_form(collector):
    assert (
        json.loads(collector.run("hosts", "--json", role="viewer").stdout)[0]["gpus"][0]["workload"]
        == HOSTILE
    )
    assert HOSTILE.replace("\x1b", "\\x1b") in collector.run("hosts").stdout
    sql = "SELECT host, workload, power_w FROM samples WHERE host = 'edge-1'"
    assert json.loads(collector.run("query", sql, "--json").stdout) == [
        {"host": "edge-1", "workload": HOSTILE, "power_w": None}
    ]
    _, row = csv.reader(io.StringIO(collector.run("query", sql, "--csv").stdout))
    assert row[1].startswith("'=cmd") and row[2] == ""


def test_join_is_ignored_once_enrolled_and_a_second_replay_changes_nothing(collector, log):
    assert replay(collector, log, collector.folder / "state", "--join", "nonsense").returncode == 0
    assert collector.query("SELECT count() AS n FROM samples WHERE host = 'edge-1'") == [{"n": 1}]


def test_an_agent_that_cannot_join_says_why_and_loses_nothing(collector, log, tmp_path):
    token, expired = collector.token("agent"), collector.token("agent", life=timedelta(seconds=-1))
    refused(replay(collector, log, tmp_path), 2, "not enrolled")
    refused(replay(collector, log, tmp_path, "--join", collector.token("admin")), 2, "not a join token")
    refused(replay(collector, log, tmp_path, "--join", token[:-9]), 2, "cut short")
    refused(replay(collector, log, tmp_path, "--join", expired), 1, "expired")
    refused(replay(collector, log, tmp_path, "--join", token), 1, "already enrolled as 'edge-1'")
    assert replay(collector, log, tmp_path, "--join", token, "--name", "edge-2").returncode == 0
    refused(replay(collector, log, tmp_path, "--name", "edge-1"), 2, "cannot write as 'edge-1'")
    assert collector.query("SELECT util_pct FROM samples WHERE host = 'edge-2'") == [{"util_pct": 40}]


def test_an_edited_identity_cannot_write_as_another_host(collector, log, tmp_path):
    assert (
        replay(collector, log, tmp_path, "--join", collector.token("agent"), "--name", "edge-3").returncode
        == 0
    )
    identity = tmp_path / "identity.json"
    identity.write_text(identity.read_text().replace('"edge-3"', '"victim"'))
    refused(replay(collector, log, tmp_path), 1, "cannot write as 'victim'")
    assert collector.query("SELECT * FROM samples WHERE host = 'victim'") == []


def test_a_second_collector_and_a_busy_port_are_refused(collector, tmp_path):
    free = f"127.0.0.1:{free_port()}"
    refused(
        warpwatch("collector", "--data", collector.data, "--grpc", free, "--http", free),
        1,
        "another collector",
    )
    for grpc, http, flag in ((collector.grpc, free, "--grpc"), (free, collector.http, "--http")):
        result = warpwatch("collector", "--data", tmp_path, "--grpc", grpc, "--http", http)
        refused(result, 1, f"already in use. Choose another address with {flag}")
    assert collector.client().hosts()


def test_people_need_a_valid_token_with_the_role(collector, tmp_path):
    made = warpwatch(
        "token", "--data", collector.data, "--role", "viewer", "--name", "wall display"
    ).stdout.strip()
    foreign = warpwatch("token", "--data", tmp_path, "--role", "admin").stdout.strip()

    def query(token):
        return warpwatch("query", "SELECT 1", "--url", collector.url, "--token", token)

    refused(query(made), 1, "needs the admin role")
    refused(query(made.replace("viewer", "admin")), 1, "invalid")
    refused(query(foreign), 1, "from another collector")
    refused(query(collector.token("agent")), 1, "join token")
    refused(query(collector.token("admin", life=timedelta(seconds=-1))), 1, "expired")
    (listed,) = [token for token in collector.client().tokens() if token.name == "wall display"]
    collector.client().revoke_token(listed.id)
    refused(query(made), 1, "revoked")


def test_every_route_wants_a_token(collector):
    document = httpx.get(f"{collector.url}/api/v1/openapi.json").json()
    open_routes = {
        (method, path)
        for path, methods in document["paths"].items()
        for method in methods
        if httpx.request(method, collector.url + re.sub(r"\{\w+\}", "x", path), json={}).status_code != 401
    }
    assert {route for route in open_routes if "/session" not in route[1]} == {("get", "/healthz")}


def test_a_large_or_broken_body_is_refused(collector):
    headers = {"Authorization": f"Bearer {collector.token('admin')}", "Content-Type": "application/json"}
    for body, status in (
        (b" " * 2**21, 413),
        (b"{", 400),
        (b'{"sql": 1}', 400),
        (b'{"sql": "\\ud800"}', 400),
    ):
        answer = httpx.post(f"{collector.url}/api/v1/query", content=body, headers=headers)
        assert (answer.status_code, type(answer.json()["detail"])) == (status, str)


def test_a_collector_out_of_reach_is_named():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        refused(warpwatch("hosts", "--url", url, "--token", "t"), 1, f"Cannot reach the collector at {url}")


def test_a_live_agent_stays_up_without_a_gpu_and_stops_cleanly(collector):
    with collector.agent("live", "--label", "site=berlin", env={"PYTHONPROFILEIMPORTTIME": "1"}) as agent:
        until(
            lambda: collector.query("SELECT 1 FROM host_samples WHERE host = 'live' AND cpu_pct IS NOT NULL")
        )
        host = until(
            lambda: (host := collector.client().host("live")).online and (host.problems or host.gpus) and host
        )
        assert host.labels == {"site": "berlin"}
        assert host.gpus or "driver" in host.problems[0]
        refused(warpwatch(*agent.args), 1, "in use by another agent")
        assert agent.stop() == 0
        imported = set(re.findall(r"^import time:.*\| +(\w+)", agent.output, re.MULTILINE))
        agent.log.write_text("")
    assert "grpc" in imported
    assert not imported & {"numpy", "rich", "warpwatch_analysis", "warpwatch_collector"}


def test_help_lists_every_command_and_a_slip_gets_a_hint():
    listed = warpwatch("--help").stdout
    assert all(f"\n  {name} " in listed for name in COMMANDS), listed
    refused(warpwatch("hots"), 2, "Did you mean 'hosts'?")


def test_the_shell_completes_commands_and_flags():
    def completions(words):
        env = {
            "_WARPWATCH_COMPLETE": "bash_complete",
            "COMP_WORDS": words,
            "COMP_CWORD": str(words.count(" ")),
        }
        return [line.partition(",")[2] for line in warpwatch(env=env).stdout.splitlines()]

    assert completions("warpwatch capt") == ["capture", "captures"]
    assert completions("warpwatch token --role o") == ["operator"]


def test_tokens_are_listed_and_revoked_by_name_or_id(collector):
    admin = collector.client()
    leaver, *twins = (admin.create_token("viewer", name) for name in ("leaver", "twin", "twin"))
    refused(collector.run("tokens", "revoke", "leavr"), 1, "Did you mean 'leaver'?")
    refused(collector.run("tokens", "revoke", "twin"), 2, "2 tokens are named")
    for which in ("leaver", twins[0].id):
        assert collector.run("tokens", "revoke", which).returncode == 0
    listed = collector.run("tokens", "--json").stdout
    revoked = {token["id"]: token["revoked"] for token in json.loads(listed)}
    assert [revoked[token.id] for token in (leaver, *twins)] == [True, True, False]
    assert leaver.secret not in listed
