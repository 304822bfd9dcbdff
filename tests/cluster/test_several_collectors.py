"""Two collectors on one database, with real gRPC, TLS and HTTP between them and their agents."""

import asyncio
import random
import re
import time
from collections import Counter
from datetime import timedelta

import grpc
import httpx
import pyarrow as pa
import pytest

from tests.support.capture_fleet import HandHost, described, pipeline
from tests.support.receiver import Hook
from tests.support.several_collectors import answer, open_site
from tests.support.store import open_database, rollup_mismatches
from tests.support.waiting import until
from warpwatch.client import Client
from warpwatch_agent.enrolment import enrol
from warpwatch_collector.auth.enrolments import FORWARDED_CERTIFICATE
from warpwatch_collector.fleet import HostStatus
from warpwatch_collector.ingest.unpacking import unpack
from warpwatch_collector.settings import IncidentSettings, Receiver
from warpwatch_collector.times import now
from warpwatch_proto.catalog import GPU
from warpwatch_proto.join_token import JoinToken
from warpwatch_proto.packing import pack
from warpwatch_proto.samples import Sample, Subject
from warpwatch_proto.v1 import agent_pb2_grpc, capture_pb2 as pb
from warpwatch_runtime.errors import UnavailableError, WarpwatchError


@pytest.fixture(scope="module")
def hook():
    with Hook() as hook:
        yield hook


@pytest.fixture(scope="module")
def whole_site(tmp_path_factory, hook):
    folder = tmp_path_factory.mktemp("site")
    settings = {
        "receivers": {"ops": Receiver(hook.url)},
        "incidents": IncidentSettings(pass_seconds=1, captures_per_hour=0),
    }
    with open_database(folder / "store") as database, open_site(folder, database) as site:
        site.node("a", **settings), site.node("b", **settings)
        yield site


@pytest.fixture
def site(whole_site):
    for node in whole_site.nodes[:2]:
        if not node.collector:
            node.start()
    yield whole_site
    for host in whole_site.hosts:
        host.hang_up()


def hand_host(site, node, name):
    offer = pb.CaptureOffer(targets=[pb.CaptureTarget(workload="detector", tool="probe")], automatic=True)
    site.hosts.append(HandHost(node, name, None, offer))
    return site.hosts[-1].connect()


def test_hosts_tokens_and_revocations_are_the_same_on_both(site):
    leader, standby = site.leader(), site.standby()
    hand_host(site, standby, "through-standby")
    assert standby.client.host("through-standby").online
    until(lambda: [host for host in leader.client.hosts() if host.name == "through-standby" and host.online])

    secret = standby.token("viewer", "made offline on the standby")
    listed = until(lambda: [token for token in leader.client.tokens() if "offline" in token.name])
    assert Client(leader.url, secret).info()
    standby.client.revoke_token(listed[0].id)
    for node in (leader, standby):
        with pytest.raises(WarpwatchError, match="revoked"):
            Client(node.url, secret).info()


def test_a_session_and_its_end_hold_on_the_other_collector_at_once(site):
    leader, standby = site.leader(), site.standby()
    until(lambda: not leader.parts.fleet.alone)
    with httpx.Client(headers={"X-Warpwatch-Page": "1"}) as browser:
        browser.post(
            f"{leader.url}/api/v1/session", json={"token": leader.token("viewer")}
        ).raise_for_status()
        assert browser.get(f"{standby.url}/api/v1/hosts").status_code == 200
        assert browser.get(f"{standby.url}/api/v1/incidents").status_code == 200
        cookies = dict(browser.cookies)
        browser.delete(f"{leader.url}/api/v1/session").raise_for_status()
    assert httpx.get(f"{standby.url}/api/v1/hosts", cookies=cookies).status_code == 401


def test_each_shows_the_latest_samples_of_the_other_and_a_revoked_host_is_refused(site):
    leader, standby = site.leader(), site.standby()
    host = hand_host(site, standby, "far")
    write = agent_pb2_grpc.AgentsStub(host._channel).Write

    def send(util_pct):
        sample = Sample(GPU, Subject(gpu=1, workload="ocr"), time.time_ns() // 10**6, {"util_pct": util_pct})
        batch = pack([sample], (), 0)
        batch.host = "far"
        return list(write(iter([batch])))

    for util_pct in (41.5, 7):
        send(util_pct)
        until(lambda: "far" in [each.name for each in leader.client.hosts()])
        until(lambda: leader.client.host("far").gpus == standby.client.host("far").gpus)
        assert [gpu.metrics["util_pct"] for gpu in leader.client.host("far").gpus] == [util_pct]
    older = JoinToken.parse(standby.token("agent"))
    leader.client.revoke_host("far")
    with pytest.raises(WarpwatchError, match="made after that"):
        asyncio.run(enrol(standby.grpc, older, "far", standby.folder))
    with pytest.raises(grpc.RpcError, match="revoked"):
        send(1)
    with pytest.raises(grpc.RpcError, match="revoked"):
        host._stub.ReadClock(pb.ClockRequest())


def test_a_status_from_a_clock_that_was_ahead_is_replaced(site):
    leader, standby = site.leader(), site.standby()

    def labels(node):
        return next((each.labels for each in node.client.hosts() if each.name == "stepped"), None)

    ahead = HostStatus(name="stepped", last_seen=now() + timedelta(days=20), labels={"at": "first"})
    row = {"kind": "host", "key": "stepped", "version": time.time_ns() + 20 * 86_400 * 10**9}
    site.database.insert("records", pa.Table.from_pylist([row | {"body": ahead.model_dump_json()}]))
    until(lambda: labels(leader))
    site.hosts.append(HandHost(standby, "stepped", {"at": "second"}, pb.CaptureOffer()))
    site.hosts[-1].connect()
    until(lambda: labels(leader) == labels(standby) == {"at": "second"})


def test_every_route_answers_alike_on_both(site):
    leader, standby = site.leader(), site.standby()
    headers = {"Authorization": f"Bearer {leader.token('admin')}"}
    paths = httpx.get(f"{leader.url}/api/v1/openapi.json").json()["paths"]
    for path in (re.sub(r"{\w+}", "0", path) for path in paths if "get" in paths[path]):
        on_leader, on_standby = (httpx.get(node.url + path, headers=headers) for node in (leader, standby))
        assert on_standby.status_code == on_leader.status_code < 500, path


def test_large_bodies_and_early_refusals_pass_through_a_standby(site, tmp_path):
    standby = site.standby()
    (trace := tmp_path / "large.wwtrace").write_bytes(random.Random(1).randbytes(2**23))
    assert standby.client.upload_capture(trace).size_bytes == 2**23
    assert httpx.post(f"{standby.url}/api/v1/capture-files", content=bytes(2**22)).status_code == 401
    assert len(standby.client.query("SELECT hex(MD5(toString(number))) FROM numbers(100000)")) == 100_000
    assert httpx.post(f"{standby.url}/api/v1/imports", content=bytes(2**16)).status_code == 401


@pytest.mark.parametrize("method", ["Http", "Request"])
def test_an_agent_cannot_use_the_collectors_own_call(site, method):
    call = hand_host(site, site.leader(), method)._channel.stream_stream(f"/warpwatch.v1.Collectors/{method}")
    with pytest.raises(grpc.RpcError) as error:
        list(call(iter([])))
    assert error.value.code() == grpc.StatusCode.PERMISSION_DENIED


def test_an_agent_cannot_speak_for_another_as_a_collector_does(site):
    victim, posing = (hand_host(site, site.leader(), name) for name in ("victim", "posing"))
    site.leader().client.revoke_host("posing")
    with pytest.raises(grpc.RpcError, match="'posing' has been revoked"):
        certificate = victim._identity.certificate.encode()
        posing._stub.ReadClock(pb.ClockRequest(), metadata=[(FORWARDED_CERTIFICATE, certificate)])


def test_a_collector_with_another_ca_is_refused(site):
    stranger = site.node("stranger")
    (stranger.settings.data / "ca.pem").unlink()
    with pytest.raises(WarpwatchError, match=r"another CA.*copy their ca\.pem"):
        stranger.start()


def test_captures_and_their_traces_outlive_the_leader_and_none_is_asked_twice(site, tmp_path):
    leader, standby = site.leader(), site.standby()
    host, data = hand_host(site, standby, "captured"), pipeline()
    leader.client.request_captures("captured")
    done = host.deliver(host.told("request"), data)
    assert (done.state, done.problem) == ("done", "cpu_stage")
    assert standby.client.download_capture(done.id, tmp_path / "relayed").read_bytes() == data
    under_way = host.asked()
    host.report(under_way, "uploading", result=described(data))
    host.chunk(under_way.id, described(data), 0, data[:100])
    host.hang_up()

    leader.stop()
    assert site.leader() is standby
    host.connect()
    assert standby.client.capture(done.id).downloadable
    assert standby.client.download_capture(done.id, tmp_path / "fetched").read_bytes() == data
    host.upload(under_way.id, described(data), data)
    until(lambda: standby.client.capture(under_way.id).state == "done")
    assert host.asked().id not in (done.id, under_way.id)
    standby.client.delete_capture(done.id[:8])
    stored = standby.collector.parts.database.select("SELECT name FROM capture_file_chunks")[
        "name"
    ].to_pylist()
    assert f"{under_way.id}.result" in stored and f"{done.id}.result" not in stored


def test_an_alert_is_sent_once_and_the_next_leader_sends_the_next(site, hook):
    def lose_a_gpu(host):
        now_ms = time.time_ns() // 10**6
        samples = [Sample(GPU, Subject(gpu=0), now_ms - ago_ms, {"gpu_lost": 1}) for ago_ms in (2000, 1000)]
        site.leader().parts.batcher.write([unpack(pack(samples, (), 0), host)])
        until(lambda: opened()[host] and not site.leader().client.receivers()[0].waiting, "the alert")

    def opened():
        alerts = [alert["incident"] for alert in hook.taken if alert["event"] == "opened"]
        return Counter(incident["host"] for incident in alerts if incident["kind"] == "hardware")

    lose_a_gpu("first")
    site.leader().stop()
    lose_a_gpu("second")
    assert opened() == {"first": 1, "second": 1}


def test_a_leader_that_is_cut_off_steps_down_and_then_follows(site):
    leader, standby = site.leader(), site.standby()
    parts = leader.parts
    leader.line.up = False
    until(lambda: standby.leads, "the standby to lead")
    leader.line.up = True
    with pytest.raises(WarpwatchError, match="stopped leading"):
        parts.tokens.create("viewer", "from a term that is over")
    until(lambda: not leader.leads and answer(leader.client.info), "the old leader to follow")
    assert standby.leads


def test_the_samples_of_a_follower_that_dies_are_rolled_up_by_a_later_leader(site):
    leader, standby = site.leader(), site.standby()
    leader.line.up = False
    rows = "".join(f"2025-02-01T00:0{minute}:00Z,{minute},0,noted\n" for minute in range(3))
    (log := site.folder / "noted.csv").write_text("time,util_pct,gpu,host\n" + rows)
    standby.client.import_log(log)
    assert len(standby.client.query("SELECT 1 FROM samples WHERE host = 'noted'")) == 3
    standby.die()
    leader.stop()
    assert not site.database.select("SELECT 1 FROM samples_1m WHERE host = 'noted'").num_rows
    leader.start()
    sql = "SELECT samples FROM samples_1h WHERE host = 'noted'"
    until(lambda: site.database.select(sql).to_pylist() == [{"samples": 3}], "the rollups")


def test_a_collector_of_another_release_passes_everything_on(site, monkeypatch, caplog):
    caplog.set_level("INFO")
    leader, standby = site.leader(), site.standby()
    caplog.clear()
    monkeypatch.setattr("warpwatch_collector.cluster.election.DIGEST", "of a later release")
    until(lambda: "Passing all connections on" in caplog.text, "the follower to stop taking samples")
    until(lambda: answer(standby.client.info))
    hand_host(site, standby, "relayed")
    assert leader.client.host("relayed").online and standby.client.host("relayed").online
    standby.stop()


def test_a_real_agent_fails_over_with_every_row_once(site, tmp_path):
    chance = random.Random(1)
    ledger = [(f"2025-03-01T00:{s // 60:02}:{s % 60:02}.000Z", chance.randrange(101)) for s in range(1200)]
    rows = "".join(f"{time},{util},0,mover\n" for time, util in ledger)
    (log := tmp_path / "log.csv").write_text("time,util_pct,gpu,host\n" + rows)
    leader, standby = site.leader(), site.standby()

    def query(sql):
        return site.database.select_limited(sql, {}).rows

    flags = ("--collector", f"{leader.grpc},{standby.grpc}", "--replay", log, "--speed", 150)
    with leader.agent("mover", *flags) as agent:
        until(lambda: query("SELECT 1 FROM samples WHERE host = 'mover'"), "the first samples")
        leader.die()
        assert query("SELECT count() FROM samples WHERE host = 'mover'")[0][0] < len(ledger)
        with pytest.raises(UnavailableError, match="leader"):
            standby.client.incidents()
        assert agent.wait() == 0
    assert query("SELECT time, util_pct FROM samples WHERE host = 'mover' ORDER BY time") == [
        *map(list, ledger)
    ]
    until(lambda: not (rollup_mismatches(query, "1m") or rollup_mismatches(query, "1h")), "the rollups")
