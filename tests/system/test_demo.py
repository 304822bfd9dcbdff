"""The demo fleet, and what shows it: `top`, /metrics in a real Prometheus, and the Grafana boards' SQL."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

from tests.support.command import WARPWATCH
from tests.support.demo import Up
from tests.support.fleet import free_port
from tests.support.hardware import has_gpu
from tests.support.paths import ROOT
from tests.support.waiting import until
from warpwatch.demo.story import HOSTS

BOARDS = ROOT / "dashboards" / "warpwatch_dashboards" / "grafana" / "dashboards"
GPUS = sum(len(host.gpus) for host in HOSTS)
VERDICTS = {
    "train-03": ("hung", "makes the job hang in `open_next_shard` (programs.py:100)"),
    "train-04": ("hollow_busy", "holds up the job in `tokenize` (programs.py:96)"),
    "train-05": ("straggler", "Its power limit is 200 W, and theirs is 700 W. It holds back 2 other GPUs"),
    "lab-02": ("utilization_drop", "`augment_batch` (unmarked.py:27)"),
}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with Up(tmp_path_factory.mktemp("demo"), "--demo") as up:
        days = "SELECT 1 FROM samples_1h GROUP BY host, gpu HAVING count() >= 24"
        until(lambda: len(up.client.query(days)) == GPUS, "a day of history", timeout_s=240)
        yield up


def test_the_demo_raises_its_planted_faults_and_names_a_cause(demo):
    planted = {("throttled", "train-02"), ("idle_allocated", "lab-01"), ("silent", "edge-19")}

    def raised():
        return {(incident.kind, incident.host) for incident in demo.client.incidents()}

    until(lambda: planted <= raised(), "the incidents", timeout_s=240)
    until(
        lambda: any("`tracker`" in each.headline for each in demo.client.incidents(host="edge-17")),
        "the cause",
    )
    assert {host for _, host in raised()} <= {"train-02", "lab-01", "edge-19", "edge-17", *VERDICTS}
    assert demo.client.info().demo


@pytest.mark.parametrize("host", VERDICTS)
def test_the_demo_shows_a_hang_a_straggler_and_a_function(demo, host):
    kind, words = VERDICTS[host]
    until(lambda: any(words in each.headline for each in demo.client.incidents(host=host)), words, 240)
    assert [each.kind for each in demo.client.incidents(host=host)] == [kind]


def test_top_lists_what_needs_attention_first(demo):
    rows = json.loads(demo.run("top", "--json").stdout)
    assert len(rows) == GPUS
    assert rows[0]["attention"] and not rows[-1]["attention"]
    assert [row["util_pct"] for row in rows if row["host"] == "edge-19"] == [None]
    harbour = json.loads(demo.run("top", "--json", "--label", "site=harbour", "--sort", "util").stdout)
    assert (len(harbour), harbour[-1]["host"], harbour[-1]["sm_active_pct"]) == (4, "edge-17", None)


def test_top_draws_a_terminal_and_leaves_on_ctrl_c(demo):
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "12"}
    with subprocess.Popen(
        [*WARPWATCH, "top", "--url", demo.url, "--token", demo.token], stdout=theirs, env=env
    ) as top:
        os.close(theirs)
        drawn = b""
        while b"more: narrow it" not in drawn:
            drawn += os.read(ours, 2**16)
        top.send_signal(signal.SIGINT)
        assert top.wait(60) == 0
    os.close(ours)
    assert f"of {GPUS} GPUs online".encode() in drawn
    assert b"train-02" in drawn and "…".encode() not in drawn


def test_a_real_prometheus_scrapes_the_collector(demo, tmp_path):
    program = shutil.which("prometheus") or pytest.skip("prometheus is not installed")
    viewer, address = demo.client.create_token("viewer", "prometheus").secret, f"127.0.0.1:{free_port()}"
    job = {
        "job_name": "w",
        "authorization": {"credentials": viewer},
        "static_configs": [{"targets": [demo.url[7:]]}],
    }
    (tmp_path / "prometheus.yml").write_text(
        json.dumps({"global": {"scrape_interval": "2s"}, "scrape_configs": [job]})
    )
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]

    def ask(query):
        try:
            answer = httpx.get(f"http://{address}/api/v1/query", params={"query": query})
        except httpx.TransportError:
            return None
        return answer.is_success and [float(series["value"][1]) for series in answer.json()["data"]["result"]]

    with subprocess.Popen([program, *flags], cwd=tmp_path, stderr=subprocess.DEVNULL) as prometheus:
        try:
            (util_pct,) = until(lambda: ask('DCGM_FI_DEV_GPU_UTIL{Hostname="train-01", gpu="2"}'))
            (sm_active,) = ask('DCGM_FI_PROF_SM_ACTIVE{hostname="train-01", gpu="2"}')
            assert 80 < util_pct <= 100 and 0.8 < sm_active <= 1
            assert ask('warpwatch_agent_up{hostname="edge-19"}') == [0]
        finally:
            prometheus.kill()


@pytest.mark.parametrize("name", ["fleet", "host", "incidents"])
def test_every_grafana_panel_has_sql_that_runs(demo, name):
    board = json.loads((BOARDS / f"{name}.json").read_text())
    (variable,) = board["templating"]["list"]
    values = {row["text"]: row["value"] for row in demo.client.query(variable["query"])}
    until(
        lambda: demo.client.query(
            "SELECT 1 FROM capture_findings WHERE workload = 'video-analytics' AND severity = 'problem'"
        )
    )
    for value in (
        [values["train-02"]] if name == "host" else [variable["allValue"], values["video-analytics"]]
    ):
        for panel in board["panels"]:
            sql = panel["targets"][0]["rawSql"].replace(f"${{{variable['name']}}}", value)
            sql = re.sub(r"\$__timeFilter\((\S+?)\)", r"\1 >= $__fromTime AND \1 <= $__toTime", sql)
            sql = re.sub(
                r"\$__timeInterval\((\S+?)\)", r"toStartOfInterval(toDateTime(\1), INTERVAL 60 second)", sql
            )
            rows = demo.client.query(
                sql.replace("$__fromTime", "now() - 21600").replace("$__toTime", "now()")
            )
            assert rows or panel["title"] == "Events", panel["title"]


def test_the_grafana_boards_are_fresh(tmp_path):
    pytest.importorskip("grafana_foundation_sdk")
    subprocess.run([sys.executable, ROOT / "dashboards" / "grafana.py", tmp_path], check=True)
    made, kept = ({path.name: path.read_text() for path in folder.iterdir()} for folder in (tmp_path, BOARDS))
    assert made == kept, "run `make dashboards`"


def test_the_demo_leaves_nothing_behind(demo):
    children = psutil.Process(demo.process.pid).children(recursive=True)
    assert demo.stop() == 0
    assert psutil.wait_procs(children, 30)[1] == []
    assert not list(demo.log.parent.glob("warpwatch-demo-*"))
    assert "Traceback" not in demo.output


@pytest.mark.skipif(has_gpu(), reason="this machine has a GPU")
def test_up_without_a_gpu_says_so_and_still_runs_an_agent(tmp_path):
    for _ in range(2):  # the second time it is enrolled already
        with Up(tmp_path, "--data", tmp_path / "data") as up:
            (host,) = until(lambda: [host for host in up.client.hosts() if host.online and host.problems])
            assert "no NVIDIA GPU" in up.output and "--demo" in up.output
            assert "No NVIDIA driver" in host.problems[0]
            assert not until(up.client.capture_offers)[0].policy_problem
        up.log.unlink()
