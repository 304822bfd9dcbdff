"""A job's ranks together."""

import json
import random
import re
import shutil
from dataclasses import replace

import pytest

import warpwatch
from tests.support.command import warpwatch as command
from tests.support.job_traces import GEMM, START_US, document, job, launched, save
from tests.support.paths import DATA
from tests.support.trace_builder import H200, TraceBuilder
from warpwatch_analysis.phrases import ranks_phrase
from warpwatch_analysis.profiles.analyze import analyse_trace
from warpwatch_analysis.profiles.serial import report_from_json
from warpwatch_analysis.profiles.trace import archive
from warpwatch_analysis.profiles.trace.call_tree import Call, CallTree
from warpwatch_analysis.profiles.trace.model import Counters, Process, Recorded, Stacks, Trace


def slow(rank_number, by_us=160_000):
    return lambda rank, step: by_us * (rank == rank_number)


def stragglers(report):
    return [finding for finding in report.findings if finding.cause == "straggler"]


def test_the_straggler_is_named_with_its_function(tmp_path):
    report = warpwatch.analyze(job(tmp_path, host_us=slow(2)))
    document = warpwatch.to_json(report)
    assert (report.verdict, report.ranks[2].verdict) == (document["verdict"], document["ranks"][2]["verdict"])
    assert document["verdict"].startswith(
        "Rank 2 arrives 160 ms late at each all-reduce: `tokenize` (data.py:10)."
    )
    assert (document["kind"], document["outcome"]) == ("job", "problem")
    first = report.findings[0]
    assert (first.cause, first.subject, first.location) == ("straggler", "rank 2", "data.py:10")
    assert first.max_speedup == pytest.approx(202 / 42, rel=0.03)
    assert "exposed_communication" not in [finding.cause for finding in report.findings]
    assert [(rank["rank"], rank["straggler"]) for rank in document["ranks"]] == [
        (n, n == 2) for n in range(4)
    ]
    assert document["ranks"][0]["findings"][0]["cause"] == "exposed_communication"
    assert {step.late_rank for step in report.steps} == {2} and len(report.steps) == 12
    assert report_from_json(document).ranks[2].straggler


def test_each_collective_is_split_into_waiting_and_transfer(tmp_path):
    report = warpwatch.analyze(job(tmp_path, host_us=slow(2), transfer_us=5_000))
    assert [rank.wait_ms / 12 for rank in report.ranks] == pytest.approx([160, 160, 0, 160], abs=0.5)
    assert [rank.transfer_ms / 12 for rank in report.ranks] == pytest.approx([5] * 4, abs=0.05)
    (collective,) = report.collectives
    assert (collective.name, collective.count) == ("all-reduce", 12)


@pytest.mark.parametrize("seed", range(6))
def test_clocks_are_aligned_however_far_apart_they_are(tmp_path, seed):
    chance = random.Random(seed)
    offsets_us = [0, *(chance.choice([-1, 1]) * int(10 ** chance.uniform(2, 10)) for _ in range(3))]
    report = warpwatch.analyze(job(tmp_path, host_us=slow(1, 30_000), clock_us=offsets_us.__getitem__))
    assert [rank.clock_offset_ms * 1000 for rank in report.ranks] == pytest.approx(offsets_us, abs=15)
    assert [finding.subject for finding in stragglers(report)] == ["rank 1"]


def test_windows_that_begin_at_different_steps_are_matched_where_they_overlap(tmp_path):
    within = {"recorded": lambda rank, step: 4 * rank <= step < 20 + 4 * rank, "steps": 28}
    report = warpwatch.analyze(job(tmp_path, 3, host_us=slow(2), **within))
    assert [rank.clock_offset_ms for rank in report.ranks] == pytest.approx([0] * 3, abs=0.02)
    assert stragglers(report)[0].evidence["late_ms"] == pytest.approx(160, abs=1)


@pytest.mark.parametrize(
    "host_us",
    [
        pytest.param(lambda rank, step: 0, id="even"),
        pytest.param(lambda rank, step: 100_000, id="all slow"),
        pytest.param(lambda rank, step: 100_000 * (step % 4 == rank), id="each in turn"),
        pytest.param(lambda rank, step: 900_000 * (step == 0 and rank == 1), id="its profiler started late"),
        pytest.param(lambda rank, step: 900_000 * (step == 5 and rank == 1), id="one hiccup"),
    ],
)
def test_where_no_rank_is_late_none_is_blamed(tmp_path, host_us):
    report = warpwatch.analyze(job(tmp_path, host_us=host_us, clock_us=lambda rank: 70_000 * rank))
    assert not stragglers(report) and not any(rank.straggler for rank in report.ranks)


def test_an_even_job_is_healthy_unless_its_transfers_are_exposed(tmp_path):
    assert warpwatch.analyze(job(tmp_path / "fast", transfer_us=500)).outcome == "healthy"
    (finding,) = warpwatch.analyze(job(tmp_path / "slow", transfer_us=40_000)).findings
    assert (finding.cause, finding.evidence["ranks"]) == ("exposed_communication", [0, 1, 2, 3])
    assert finding.evidence["transfer_ms"] > 50 * finding.evidence["wait_ms"]


def test_a_slow_gpu_is_told_from_a_slow_host(tmp_path):
    (finding,) = stragglers(
        warpwatch.analyze(job(tmp_path, kernel_us=lambda rank, step: 40_000 + 20_000 * (rank == 3)))
    )
    assert finding.subject == "rank 3" and f"`{GEMM}` takes 1.5 times as long" in finding.summary


def test_a_slow_host_of_several_ranks_is_one_finding(tmp_path):
    report = warpwatch.analyze(job(tmp_path, 8, host_us=lambda rank, step: 50_000 * (rank >= 4)))
    assert [finding.evidence["ranks"] for finding in stragglers(report)] == [[4, 5, 6, 7]]
    assert report.verdict.startswith("Ranks 4 to 7 arrive 50")
    assert report.findings[0].subject == "ranks 4 to 7"


def test_late_ranks_with_different_reasons_do_not_share_one(tmp_path):
    causes = {"host_us": slow(1, 50_000), "kernel_us": lambda rank, step: 40_000 + 45_000 * (rank == 6)}
    verdict = warpwatch.analyze(job(tmp_path, 8, **causes)).verdict
    assert verdict.startswith("Ranks 1 and 6 arrive") and ": on rank " in verdict


@pytest.mark.parametrize("at_step", [0, 5])
def test_one_long_stall_is_named_and_is_not_communication(tmp_path, at_step):
    host_us = lambda rank, step: 900_000 * (step == at_step and rank == 1)  # noqa: E731
    report = warpwatch.analyze(job(tmp_path, host_us=host_us, steps=12 if at_step else 2, transfer_us=500))
    assert "exposed_communication" not in [finding.cause for finding in report.findings]
    assert report.verdict.startswith("Rank 1 stalls once, for 900 ms, before one all-reduce: `tokenize`")


def test_a_profiler_that_starts_late_is_no_problem_of_the_job(tmp_path):
    report = warpwatch.analyze(job(tmp_path, host_us=lambda rank, step: 900_000 * (step == 0 and rank == 1)))
    assert ([finding.cause for finding in report.findings], report.outcome) == (["startup"], "inconclusive")


def test_slow_transfers_stay_a_problem_beside_a_stall(tmp_path):
    host_us = lambda rank, step: 300_000 * (step == 5 and rank == 1)  # noqa: E731
    first, second = warpwatch.analyze(job(tmp_path, host_us=host_us, transfer_us=100_000)).findings[:2]
    assert (first.cause, first.evidence["ranks"]) == ("exposed_communication", [0, 1, 2, 3])
    assert first.share == pytest.approx(1200 / 1980, abs=0.01) and second.subject in ("rank 1", "tokenize")


def test_waiting_for_a_missing_rank_is_not_called_slow_communication(tmp_path):
    (job(tmp_path, host_us=slow(2)) / "worker3.pt.trace.json.gz").unlink()
    report = warpwatch.analyze(tmp_path)
    assert "a rank whose trace is missing: rank 2." in report.verdict and not stragglers(report)
    assert report.findings[0].advice.startswith("First add the traces")


def test_only_the_ranks_of_a_process_group_wait_for_each_other(tmp_path):
    halves = {"group_of": lambda rank: rank // 2, "host_us": lambda rank, step: 30_000 * (rank >= 2)}
    report = warpwatch.analyze(job(tmp_path, **halves))
    assert not stragglers(report)
    assert all(rank.wait_ms < 12 * 0.4 for rank in report.ranks)


def test_missing_ranks_are_stated(tmp_path):
    (job(tmp_path, world_size=8) / "worker2.pt.trace.json.gz").unlink()
    report = warpwatch.analyze(tmp_path)
    assert (report.world_size, report.missing_ranks) == (8, (1, 4, 5, 6, 7))
    assert "Missing: ranks 1 and 4 to 7." in report.warnings[0]


@pytest.mark.parametrize(
    ("ranks", "words"),
    [([2], "rank 2"), ([1, 0], "ranks 0 and 1"), ([0, 1, 2, 5, 7], "ranks 0 to 2, 5 and 7")],
)
def test_ranks_are_listed_briefly(ranks, words):
    assert ranks_phrase(ranks) == words


class TestFiles:
    def test_several_files_are_the_same_as_their_folder(self, tmp_path):
        files = sorted(job(tmp_path, host_us=slow(0)).iterdir())
        one, other = (
            json.loads(command("analyze", "--json", *given).stdout) for given in (files, [tmp_path])
        )
        assert one == other and one["findings"][0]["subject"] == "rank 0"

    def test_other_files_in_the_folder_are_left_out_and_named(self, tmp_path):
        (job(tmp_path) / "notes.txt").write_text("the run of Tuesday\n")
        (tmp_path / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
        report = warpwatch.analyze(tmp_path)
        assert len(report.ranks) == 4 and report.warnings == (
            "These files are not traces, and are left out: notes.txt.",
        )

    def test_a_cut_file_in_the_folder_is_an_error(self, tmp_path):
        cut = job(tmp_path) / "worker1.pt.trace.json.gz"
        cut.write_bytes(cut.read_bytes()[:-200])
        done = command("analyze", tmp_path)
        assert done.returncode == 2 and cut.name in done.stderr and "truncated" in done.stderr

    def test_of_several_cycles_in_a_folder_the_latest_is_used(self, tmp_path):
        late = job(tmp_path / "late", host_us=slow(2), clock_us=lambda rank: 10**8)
        for path in job(tmp_path / "early", host_us=slow(1)).iterdir():
            path.rename(late / f"z{path.name}")
        report = warpwatch.analyze(late)
        assert (len(report.ranks), report.findings[0].subject) == (4, "rank 2")
        assert "4 of the 8 traces are left out" in report.warnings[0]

    def test_the_cycles_of_one_process_are_no_job(self, tmp_path):
        for cycle, name in enumerate(["early", "late"]):
            events = launched(name, START_US + cycle * 10**6, 100, 1)
            save(tmp_path / f"host_700.170000000{cycle}.pt.trace.json", document(events))
        report = warpwatch.analyze(tmp_path)
        assert (report.kind, [kernel.name for kernel in report.kernels]) == ("trace", ["late"])
        assert "1 of the 2 traces" in report.warnings[0]

    def test_two_files_that_are_given_for_one_rank_are_refused(self, tmp_path):
        shutil.copy(job(tmp_path) / "worker1.pt.trace.json.gz", tmp_path / "again.json.gz")
        with pytest.raises(warpwatch.InputError, match=r"again\.json\.gz and .*worker1.* are both rank 0"):
            warpwatch.analyze(sorted(tmp_path.iterdir()))

    def test_traces_without_ranks_take_them_from_their_names(self, tmp_path):
        for name in ("run.rank10", "run.rank2"):
            archive.save(TraceBuilder().kernel("k", 0, 10).build(), tmp_path / f"{name}.wwtrace")
        report = warpwatch.analyze(tmp_path)
        assert [rank.rank for rank in report.ranks] == [2, 10]
        assert "could be matched" in report.warnings[0] and report.outcome == "inconclusive"


def several_gpus(one_process):
    builder = TraceBuilder([replace(H200, number=n, uuid=None) for n in range(2)])
    for start in range(0, 500_000, 50_000):
        for gpu, computing in enumerate((20_000, 45_000)):
            place = {"device": gpu, "pid": 100 + gpu * (not one_process), "tid": 100 + gpu}
            builder.kernel("layer", start, computing, **place)
            builder.kernel("ncclDevKernel_AllGather_RING_LL", start + computing, 49_990 - computing, **place)
    return builder.build()


@pytest.mark.parametrize("one_process", [False, True])
def test_one_trace_with_several_gpus_is_a_job_and_keeps_its_tables(one_process):
    report = analyse_trace(several_gpus(one_process)).report
    assert (report.kind, report.findings[0].subject) == ("job", "rank 1")
    assert [gpu.device for gpu in report.gpus] == [0, 1] and {kernel.device for kernel in report.kernels} == {
        0,
        1,
    }


def test_the_recorded_job_compares_with_itself_by_its_straggler():
    folder = DATA / "pytorch" / "slow-rank"
    found = warpwatch.diff(folder, folder)
    assert (found.kind, found.regression) == ("job", False) and found.headline.endswith("(rank 1)")


def test_a_diff_of_jobs_shows_what_the_straggler_does(tmp_path):
    found = warpwatch.diff(job(tmp_path / "before"), job(tmp_path / "after", host_us=slow(3)))
    assert found.regression and "`tokenize`" in found.headline and found.unit == "a step"
    assert [change.name for change in found.account if change.significant and change.change_ms > 0] == [
        "idle"
    ]


def test_a_diff_says_first_that_the_job_got_faster(tmp_path):
    found = warpwatch.diff(job(tmp_path / "before", host_us=slow(3)), job(tmp_path / "after"))
    assert not found.regression
    assert re.match(
        r"The job takes 42\.\d ms a step, against 202\. On rank 3, a CPU stage .* no longer", found.headline
    )


class TestWatched:
    """Stacks and counters, and no collectives."""

    WAIT = (Call("step", "train.py", 40, ""), Call("cudaStreamSynchronize", "", 0, "libcudart"))
    TOKENIZE = (Call("step", "train.py", 35, ""), Call("tokenize", "data.py", 10, ""))
    LOG = (Call("ship_logs", "train.py", 80, ""),)

    def report(self, *threads_by_rank, sms=None):
        """Each thread is a list of stacks, which share one second evenly."""
        tree, rows = CallTree(), []
        for rank, threads in enumerate(threads_by_rank):
            for tid, stacks in enumerate(threads):
                for at, stack in enumerate(stacks):
                    times = (at * 10**9 // len(stacks), (at + 1) * 10**9 // len(stacks))
                    rows.append((*times, 100 + rank, 100 + rank + 50 * tid, tree.add_stack(stack)))
        ranks = range(len(threads_by_rank))
        columns = dict(
            zip(("start_ns", "end_ns", "pid", "tid", "frame"), zip(*rows, strict=True), strict=True)
        )
        levels = {"busy": 1000, "tensor": 300, "dram": 300, "sm": sms or 600, "device": list(ranks)}
        trace = Trace(
            "watch",
            frozenset({Recorded.STACKS, Recorded.COUNTERS}),
            devices=tuple(replace(H200, number=rank) for rank in ranks),
            processes=tuple(Process(100 + rank, 100 + rank, rank=rank, devices=(rank,)) for rank in ranks),
            frames=tree.freeze(),
            python_stacks=Stacks.of(**columns),
            counters=Counters.of(start_ns=[0] * len(ranks), end_ns=10**9, **levels),
        )
        return analyse_trace(trace).report

    @pytest.mark.parametrize("peers", [1, 2, 7])
    def test_the_rank_whose_stack_differs_makes_the_job_hang(self, peers):
        first = self.report([[self.WAIT]], [[self.TOKENIZE]], *[[[self.WAIT]]] * (peers - 1)).findings[0]
        assert (first.subject, first.location, first.evidence["hangs"]) == ("rank 1", "data.py:10", True)
        assert first.evidence["peers_at"] == "train.py:40" and first.max_speedup is None

    def test_a_rank_that_is_only_slow_does_not_hang(self):
        first = self.report([[self.WAIT]], [[self.WAIT]], [[self.TOKENIZE, self.WAIT]]).findings[0]
        assert (first.subject, first.evidence["hangs"], first.max_speedup) == ("rank 2", False, 2)

    @pytest.mark.parametrize("peers", [2, 6])
    def test_several_slow_ranks_are_named_together(self, peers):
        report = self.report(*[[[self.TOKENIZE, self.WAIT]]] * 2, *[[[self.WAIT]]] * peers)
        assert report.verdict.startswith("Ranks 0 and 1 hold up the job in `tokenize` (data.py:10).")

    def test_an_extra_thread_is_no_difference(self):
        assert not stragglers(self.report([[self.WAIT], [self.LOG]], [[self.WAIT]], [[self.WAIT]]))

    def test_the_rank_that_waits_for_the_others_is_not_blamed(self):
        busy = [[self.TOKENIZE, self.WAIT]]
        assert not stragglers(self.report([[self.WAIT]], busy, busy))

    def test_ranks_that_wait_for_their_own_input_do_not_wait_for_a_peer(self):
        loading = [[(Call("step", "train.py", 33, ""), Call("__next__", "dataloader.py", 700, "torch"))]]
        assert not stragglers(self.report(loading, loading, [[self.TOKENIZE]]))

    def test_a_gpu_whose_sms_work_while_the_others_wait_is_the_slow_one(self):
        alike = [[[self.WAIT]]] * 4
        assert [each.subject for each in stragglers(self.report(*alike, sms=[620, 950, 600, 610]))] == [
            "rank 1"
        ]
        assert stragglers(self.report(*alike, sms=[620, 950, 940, 610]))[0].subject == "ranks 1 and 2"
        assert not stragglers(self.report(*alike, sms=[620, 650, 600, 610]))
