import json
import re
import shutil
import socket
import ssl
import subprocess

import httpx

from tests.support.command import warpwatch
from tests.support.fleet import CollectorProcess, Service
from tests.support.recording import RecordingCollector
from tests.support.waiting import until
from warpwatch_agent import identity
from warpwatch_agent.agent import _credentials
from warpwatch_agent.settings import AgentSettings
from warpwatch_proto.join_token import JoinToken


def test_a_certificate_renews_itself_and_samples_go_on(tmp_path):
    path = tmp_path / "agent-a" / "identity.json"
    collector = CollectorProcess(tmp_path, env={"WARPWATCH_CERTIFICATE_DAYS": "10"})
    with collector, collector.agent("a") as agent:
        until(lambda: collector.query("SELECT 1 FROM host_samples"))
        before = json.loads(path.read_text())
        collector.kill()
        collector.env = {}  # against a year, ten days are nearly over
        collector.start()
        until(lambda: json.loads(path.read_text())["certificate"] != before["certificate"])
        count = "SELECT count() AS n FROM host_samples"
        (stored,) = collector.query(count)
        until(lambda: collector.query(count)[0]["n"] > stored["n"] + 2)
        assert json.loads(path.read_text())["key"] != before["key"]
        assert agent.output.count("Renewed") == 1

        collector.client().revoke_host("a")
        assert agent.wait() == 1
        assert "has been revoked" in agent.output


def test_a_copy_of_a_running_agent_is_refused_before_it_writes(tmp_path):
    with RecordingCollector(tmp_path) as collector, collector.agent("a"):
        until(lambda: collector.batches)
        eras = {batch.clock_era for batch in collector.batches}
        shutil.copytree(
            tmp_path / "agent-a", tmp_path / "copy", ignore=shutil.ignore_patterns("run", "*.batch*")
        )
        flags = ("agent", "--collector", collector.grpc, "--state", tmp_path / "copy")
        result = warpwatch(*flags, env={"WARPWATCH_RUN_DIR": str(tmp_path / "run")})
        assert result.returncode == 1
        assert "Another machine is online as 'a'" in result.stderr
        assert {batch.clock_era for batch in collector.batches} == eras
        assert collector.fleet.online("a")
        assert identity.Identity.load(tmp_path / "copy") is None


def test_an_identity_from_other_hardware_is_set_aside(tmp_path, monkeypatch):
    (board := tmp_path / "serial-number").write_text("1")
    monkeypatch.setattr(identity, "_HARDWARE_IDS", {"board": board, "dmi": tmp_path / "absent"})
    identity.Identity("a", "ca", "certificate", "key", identity.this_machine()).save(tmp_path)
    (tmp_path / "spool").mkdir()
    settings = AgentSettings(state=tmp_path, join=RecordingCollector(tmp_path).token("agent"))
    assert _credentials(settings).host == "a"
    board.write_text("2")
    assert isinstance(_credentials(settings), JoinToken)
    assert sorted(path.name for path in tmp_path.glob("cloned-*/*")) == ["identity.json", "spool"]


def test_an_agent_moves_on_to_a_collector_that_is_up(tmp_path):
    with RecordingCollector(tmp_path) as first, RecordingCollector(tmp_path) as second:
        agent = first.agent("a", "--collector", f"{first.grpc},{second.grpc}")
        with agent:
            until(lambda: first.batches or second.batches)
            used, spare = (first, second) if first.batches else (second, first)
            used.call(used._server.stop(None))
            until(lambda: spare.batches)
            assert spare.fleet.online("a")


def test_systemd_hears_of_readiness_and_the_watchdog_is_fed(tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0warpwatch-test-{tmp_path.name}-{id(manager)}")
        manager.settimeout(120)
        env = {"NOTIFY_SOCKET": "@" + manager.getsockname()[1:].decode(), "WATCHDOG_USEC": "300000"}
        with RecordingCollector(tmp_path) as collector, collector.agent("a", env=env):
            assert sorted(manager.recv(64) for _ in range(4)) == [b"READY=1", *[b"WATCHDOG=1"] * 3]


def test_http_takes_the_operators_certificate(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ("-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key)
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    plan = CollectorProcess(tmp_path)
    result = warpwatch(*plan.args, env={"WARPWATCH_TLS_CERTIFICATE": str(certificate)})
    assert (result.returncode, "not a certificate and its key" in result.stderr) == (2, True)

    env = {"WARPWATCH_TLS_CERTIFICATE": str(certificate), "WARPWATCH_TLS_KEY": str(key)}
    with Service(plan.log, *plan.args, env=env) as collector:
        until(lambda: "Agents connect" in collector.output)
        url = f"https://{plan.http}"
        assert (
            httpx.get(f"{url}/healthz", verify=ssl.create_default_context(cafile=certificate)).status_code
            == 200
        )
        hosts = ("hosts", "--json", "--url", url, "--token", plan.token("viewer"))
        assert re.search("certificate verify failed.*SSL_CERT_FILE", warpwatch(*hosts).stderr)
        assert "https://" in warpwatch(*hosts, "--url", f"http://{plan.http}").stderr
        assert warpwatch(*hosts, env={"SSL_CERT_FILE": str(certificate)}).stdout == "[]\n"


def test_an_agent_follows_its_join_file_to_a_collector_with_another_ca(tmp_path):
    join, state = tmp_path / "join", tmp_path / "state"
    env = {"WARPWATCH_JOIN_FILE": str(join), "WARPWATCH_RUN_DIR": str(tmp_path / "run")}
    refused = warpwatch("agent", "--state", state, env=env)
    assert refused.returncode == 2 and f"Cannot read the token in {join}" in refused.stderr
    for name in ("old", "new"):
        with RecordingCollector(tmp_path / name) as collector:
            join.write_text(f"\ufeff{collector.token('agent')}\r\n")
            flags = ("--collector", collector.grpc, "--state", state, "--name", "a")
            with Service(tmp_path / "agent.log", "agent", *flags, env=env) as agent:
                until(lambda collector=collector: collector.fleet.online("a"))
    assert agent.output.count("another CA") == 1

    enrolled = identity.Identity.load(state)
    assert _credentials(AgentSettings(state=state, join_file=join)) == enrolled
    join.unlink()
    assert _credentials(AgentSettings(state=state, join_file=join)) == enrolled
