"""Commands and their completion, in this process, against a real collector."""

import json
import socket
import time

import pytest
from click.shell_completion import ShellComplete
from click.testing import CliRunner

from tests.support.capture_fleet import LocalCollector, pipeline
from tests.support.profiler_files import saved
from tests.support.store import delivery
from warpwatch import completion
from warpwatch.main import cli
from warpwatch_analysis.telemetry.anomalies.anomaly import Anomaly
from warpwatch_analysis.telemetry.anomalies.fleet import GpuId
from warpwatch_collector.control.incidents.store import from_anomaly
from warpwatch_proto.catalog import GPU
from warpwatch_proto.samples import Sample, Subject


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with LocalCollector(tmp_path_factory.mktemp("commands")) as collector:
        for name in ("edge-2", "edge-1", "edge-$(date)", "train-1"):
            collector.host(name)
        yield collector


@pytest.fixture
def flags(collector):
    return ["--url", collector.url, "--token", collector.token("operator")]


def offered(*words):
    *before, incomplete = words
    return [
        item.value for item in ShellComplete(cli, {}, "warpwatch", "").get_completions(before, incomplete)
    ]


def run(*words):
    return CliRunner().invoke(cli, words, catch_exceptions=False)


def test_hosts_are_offered_unless_a_shell_would_run_their_names(flags):
    assert offered("capture", *flags, "e") == ["edge-1", "edge-2"]
    assert offered("anomalies", *flags, "--host", "t") == ["train-1"]


def test_a_refusal_or_a_silent_collector_offers_nothing(collector, monkeypatch, capsys):
    assert offered("hosts", "--url", collector.url, "--token", "wrong", "") == []
    monkeypatch.setattr(completion, "PATIENCE_S", 0.01)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert offered("hosts", "--url", f"127.0.0.1:{silent.getsockname()[1]}", "--token", "any", "") == []
    assert capsys.readouterr() == ("", "")


def test_a_listing_group_offers_its_commands_and_the_flags_of_its_list():
    assert offered("captures", "d") == ["delete", "diff", "download"]
    assert offered("captures", "--sta") == ["--state"]


@pytest.mark.parametrize("words", [["hosts"], ["captures"], ["captures", "show"]])
def test_every_command_takes_h_for_help(words):
    assert run(*words, "-h").stdout == run(*words, "--help").stdout != ""


def test_captures_are_listed_by_date_and_compared(collector, flags, tmp_path):
    files = (saved(tmp_path, pipeline(us), f"{us}.wwtrace") for us in (1_000, 9_000))
    fast, slow = (collector.reaches(collector.client.upload_capture(file), "done").id for file in files)
    for times, count in ((["--since", "2001-01-01"], 2), (["--since", "1h"], 2), (["--until", "1h"], 0)):
        assert len(json.loads(run("captures", "--json", *times, *flags).stdout)) == count
    assert [run("captures", "diff", *ids, *flags).exit_code for ids in ((fast, slow), (slow, fast))] == [3, 0]


def test_top_marks_every_gpu_of_a_wide_incident(collector, flags):
    now_s, members = int(time.time()), tuple(GpuId("train-1", gpu) for gpu in range(30))
    samples = [Sample(GPU, Subject(gpu=each.gpu), now_s * 1000, {"util_pct": 5}) for each in members]
    collector.parts.batcher.write([delivery("train-1", samples)])
    wide = Anomaly("wide", "fleet_regression", None, None, "train", now_s, now_s, "It fell.", {}, members, ())
    collector.parts.incidents.follow([from_anomaly(wide)])
    rows = json.loads(run("top", "--json", *flags).stdout)
    assert [row["attention"] for row in rows] == ["fleet_regression"] * 30
