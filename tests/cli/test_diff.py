import json

import pytest
from click.testing import CliRunner

from tests.support.command import warpwatch
from tests.support.pipeline_trace import archived, pipeline
from tests.support.trace_builder import TraceBuilder
from warpwatch.commands.diff import command


@pytest.fixture
def pair(tmp_path):
    traces = {"fast": pipeline(), "slow": pipeline(tracker=25_000)}
    return [str(archived(tmp_path, trace, name)) for name, trace in traces.items()]


def test_a_regression_exits_3_with_only_json_on_stdout(pair):
    done = warpwatch("diff", *pair, "--json")
    assert (done.returncode, done.stderr) == (3, "")
    assert json.loads(done.stdout)["regression"] is True


def test_the_verdict_comes_first_then_the_tables(pair):
    result = CliRunner().invoke(command, pair)
    assert result.stdout.startswith("Regression. `tracker` takes")
    assert all(text in result.stdout for text in ("By stage, a batch", "By kernel", "By cause", "±"))
    assert "  CPU stage: tracker" in result.stdout and "cpu_stage" not in result.stdout


def test_inconclusive_traces_without_a_unit_of_work_cannot_tell(tmp_path):
    def one_short_kernel(name):
        return str(archived(tmp_path, TraceBuilder().kernel(name, 100, 900).build(), name))

    pair = [one_short_kernel(name) for name in "ab"]
    result = CliRunner().invoke(command, pair)
    assert result.exit_code == 0
    assert result.stdout.startswith("Inconclusive. Cannot tell whether the work got slower: both traces")
    answer = json.loads(CliRunner().invoke(command, [*pair, "--json"]).stdout)
    assert (answer["regression"], answer["inconclusive"]) == (False, True)


def test_an_improvement_or_a_tolerated_slowdown_exits_0(pair):
    for args in (pair[::-1], [*pair, "--threshold", "200"]):
        result = CliRunner().invoke(command, args)
        assert (result.exit_code, result.stdout[:14]) == (0, "No regression.")
