"""The probe in real CUDA programs. Set PROBE_RECORDINGS to a folder to keep the recordings."""

import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.capture_host import Host
from tests.support.command import WARPWATCH
from tests.support.planted import SCENARIOS, TORCH_SCENARIOS, expected
from tests.support.probe_rig import Rig
from tests.support.probe_standin import build
from tests.support.probe_workers import MANY_THREADS, PROGRAMS, TORCH_GRAPHS, Workers, build_workers
from tests.support.waiting import until
from warpwatch_agent.capture.failure import CaptureFailure, Refusal
from warpwatch_agent.capture.tool import Risk
from warpwatch_analysis.profiles.diagnoses import diagnose
from warpwatch_analysis.profiles.readers import nsys_report, probe
from warpwatch_analysis.profiles.trace.selection import select
from warpwatch_analysis.profiles.trace.window import Window
from warpwatch_runtime.nsight import find_nsys

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")]

CYCLES = 200
# CUPTI itself keeps this much from each attach, at most: benchmarks.gpu_probe shows it alone.
MAX_MIB_PER_CYCLE = 0.25
MAX_MIB_PER_CYCLE_STAYING = 0.75  # it goes with the work traced, and so with the share of the GPU
# Either profiler slows these, each by its own amount.
LAUNCH_BOUND = {"tiny-kernels", "sync-stall", "item"}


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    return build_workers(tmp_path_factory.mktemp("workers"))


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as rig:
        yield rig


def kept(recording, name):
    if folder := os.environ.get("PROBE_RECORDINGS"):
        shutil.copytree(recording.data, Path(folder, name), dirs_exist_ok=True)
    return probe.read(recording.data)


def names(trace, column):
    return {trace.strings[index] for index in column}


@pytest.mark.parametrize(
    ("torch", "arguments", "detaches"),
    [
        (False, MANY_THREADS, True),
        (False, ["sporadic"] * 8, True),
        (False, MANY_THREADS, False),
        (True, [], True),
        (True, [], False),
    ],
    ids=["threads", "sporadic", "threads-staying", "torch-graphs", "torch-graphs-staying"],
)
def test_many_cycles_do_no_harm(rig, workers, torch, arguments, detaches):
    env = rig.environment("soak", WARPWATCH_STAY_ATTACHED=str(int(not detaches)))
    env["MALLOC_PERTURB_"] = "165"  # which brings out any use of freed memory
    with Workers(TORCH_GRAPHS if torch else workers, *arguments, env=env) as program:
        program.start()
        sizes_mib, recordings = [], []
        for cycle in range(CYCLES):
            try:
                recordings.append(rig.record("soak", 0.01 if cycle % 10 else 0.2))
                shutil.rmtree(recordings[-1].data)
            except CaptureFailure as failure:
                assert failure.cause == "no_cuda_events", (cycle, failure)
            assert program.process.poll() is None, cycle
            sizes_mib.append(program.resident_mib())
        time.sleep(5)
        asleep_growth_mib = program.resident_mib() - sizes_mib[-1]
        stretch = program.pause()
    growth_mib = sizes_mib[-1] - sizes_mib[CYCLES // 2]
    stayed = sum(any("CUPTI stays" in warning for warning in each.warnings) for each in recordings)
    print(f"{len(recordings)} with work, {stayed} stayed; {stretch}; MiB: {sizes_mib[::50]} {sizes_mib[-1]}")
    print(f"then {asleep_growth_mib:.2f} MiB in 5 s between captures")
    assert len(recordings) > CYCLES / 4
    assert (stretch.errors, stayed == 0) == (0, detaches)
    assert growth_mib < (MAX_MIB_PER_CYCLE if detaches else MAX_MIB_PER_CYCLE_STAYING) * CYCLES / 2
    assert asleep_growth_mib < 1


def test_every_window_has_every_kind_of_record(rig, workers):
    with Workers(workers, "nvtx", "copy", "replay", env=rig.environment("mixed")) as program:
        program.start()
        for _ in range(3):
            trace = probe.read(rig.record("mixed", 0.3).data)
            assert {trace.labels[index] for index in trace.kernels.name} == {"churn", "increment"}
            assert names(trace, trace.ranges.name) == {"frame", "infer"}
            assert names(trace, trace.ranges.domain) == {"", "pipeline"}
            assert "cudaGraphLaunch_v10000" in names(trace, trace.calls.name)
            assert len(trace.memsets) and trace.copies.pageable.any() and not trace.copies.pageable.all()
        kept(rig.record("mixed", 0.02), "every-record")


def test_two_processes_an_idle_one_an_agent_that_goes_and_an_exit(rig, workers):
    env = rig.environment("pair")
    with Workers(workers, "heavy", env=env) as first, Workers(workers, "nvtx", env=env) as second:
        assert rig.begin("pair", 0.1).exception().cause == "no_cuda_events"
        first.start()
        second.start()
        assert set(kept(rig.record("pair", 0.3), "pair").kernels.pid) == {first.pid, second.pid}
        rig.begin("pair", 60)
        time.sleep(0.5)
        rig.stop()
        rig.start()
        until(lambda: len(set(rig.trace("pair", 0.3).kernels.pid)) == 2)
        assert first.pause().errors == second.pause().errors == 0
        first.start()
        recording = rig.begin("pair", 60)
        time.sleep(0.5)
    assert recording.exception().cause == "target_exited"


def test_an_exit_at_any_moment_of_a_capture_is_clean(rig, workers):
    for delay_ms in range(0, 200, 20):
        with Workers(workers, "launch", "replay", env=rig.environment(f"brief-{delay_ms}")) as program:
            program.start()
            rig.begin(f"brief-{delay_ms}", 0.01).exception()  # after which its graph is known to be old
            rig.begin(f"brief-{delay_ms}", 0.02)
            time.sleep(delay_ms / 1000)


def test_so_is_one_while_the_attach_waits_for_a_long_kernel(rig, workers):
    with Workers(workers, "backlog", env=rig.environment("late")) as program:
        program.start()
        time.sleep(0.1)
        recording = rig.begin("late", 0.02)
        time.sleep(0.3)
        assert not recording.done()
    assert recording.exception().cause == "target_exited"


def test_pytorch_has_its_ranges_and_its_own_profiler_afterwards(rig):
    with Workers(TORCH_GRAPHS, "profiled", env=rig.environment("torch")) as program:
        program.start()
        for seconds in (0.3, 0.1):
            trace = kept(rig.record("torch", seconds), "torch")
            assert names(trace, trace.ranges.name) == {"replay", "eager"}
        assert program.pause().errors == 0
        failure = rig.begin("torch", 0.1).exception()
        program.start()
        assert program.pause().errors == 0
    assert failure.cause == "profiler_busy"


def test_where_cupti_stays_pytorchs_profiler_does_no_harm(rig):
    env = rig.environment("torch", WARPWATCH_STAY_ATTACHED="1")
    with Workers(TORCH_GRAPHS, "profiled-in-vain", env=env) as program:
        for _ in range(2):
            program.start()
            assert len(rig.trace("torch", 0.2).kernels)
            assert program.pause().errors == 0


class TestOnAGpuThatNeverPauses:
    @pytest.fixture
    def host(self, tmp_path):
        with Host(tmp_path / "host") as host, host.agent():
            yield host

    @staticmethod
    @contextmanager
    def running(host, program, *arguments):
        command = [*WARPWATCH, "run", "--name", "full", "--", *program]
        with Workers(command, *arguments, env=os.environ | host.env) as running:
            running.start()
            host.desk.target("full", lambda target: target.tool)
            time.sleep(1)  # The driver's figure looks back, to what ran before.
            until(lambda: any((row["util_pct"] or 0) >= 98 for row in host.collector.samples()[-1:]), "load")
            yield running
            running.pause()
            running.start()
            time.sleep(0.1)
            stretch = running.pause()
        assert stretch.iterations and not stretch.errors

    @pytest.mark.parametrize("automatic", [True, False])
    def test_a_persistent_kernel_is_spared(self, host, workers, automatic):
        with self.running(host, workers, "sporadic", "persistent"):
            report = host.desk.capture(0.2, tool="probe", automatic=automatic)
        assert report.cause == "may_deadlock" and "has not ended" in report.message

    def test_a_schedule_captures_work_that_ends(self, host, workers):
        with self.running(host, workers, "heavy", "heavy", "replay"):
            assert host.desk.result(host.desk.capture(0.2, tool="probe", automatic=True))


@pytest.mark.parametrize("torch", [False, True])
def test_a_program_is_left_alone_while_it_makes_graphs(rig, workers, torch):
    with Workers(TORCH_GRAPHS if torch else workers, "record", env=rig.environment("maker")) as program:
        program.start()
        failures = [rig.begin("maker", 0.1, risk=risk).exception() for risk in (None, Risk("Looking."))]
        assert program.pause().errors == 0
        assert rig.begin("maker", 0.1).exception().cause == "no_cuda_events"
    assert all("is making CUDA graphs" in str(failure) for failure in failures)


@pytest.mark.parametrize("torch", [False, True])
def test_many_windows_in_which_graphs_are_made_do_no_harm(rig, workers, torch, tmp_path):
    """This build waits for 20 ms without a new graph, and not 1 s, so that its windows can meet one."""
    hasty = str(build(tmp_path) / "probe.so")
    env = rig.environment("maker", CUDA_INJECTION64_PATH=hasty, NVTX_INJECTION64_PATH=hasty)
    command = (TORCH_GRAPHS, "record") if torch else (workers, "renew")
    with Workers(*command, env=env | {"MALLOC_PERTURB_": "165"}) as program:
        program.start()
        saw_one_begun = []
        for cycle in range(CYCLES):
            try:
                trace = rig.trace("maker", 0.2)
            except CaptureFailure as failure:
                assert failure.cause in ("unsafe_to_attach", "no_cuda_events"), (cycle, failure)
            else:
                saw_one_begun.append(any("BeginCapture" in name for name in names(trace, trace.calls.name)))
        assert program.pause().errors == 0
    assert len(saw_one_begun) > CYCLES / 4 and any(saw_one_begun[-10:])


def test_cupti_stays_if_the_program_begins_to_make_graphs_during_a_window(rig, workers):
    with Workers(workers, "renew", env=rig.environment("late")) as program:
        for _ in range(2):
            recording = rig.begin("late", 3)
            time.sleep(2.5)
            program.start()
            assert "CUPTI stays" in recording.result().warnings[0]
            time.sleep(0.5)
            assert program.pause().errors == 0


def test_a_look_for_a_persistent_kernel_does_pytorch_no_harm(rig):
    risk = Risk("Looking.", Refusal("may_deadlock", "It could not tell."))
    with Workers(TORCH_GRAPHS, env=rig.environment("torch")) as program:
        program.start()
        assert len(rig.trace("torch", 0.2, risk=risk).kernels)
        assert program.pause().errors == 0


@pytest.mark.alone
class TestAgreementWithNsys:
    """All the programs start together, and nsys writes its reports together. The windows take turns."""

    WINDOW_S, LEAD_S, TAIL_S = 0.5, 0.08, 0.17

    @staticmethod
    def start(planted, name, seconds, launcher=(), env=None):
        program = [sys.executable, PROGRAMS / "torch_on_cue.py"] if name in TORCH_SCENARIOS else planted
        return Workers([*launcher, *program], name, "--seconds", str(seconds), env=env)

    @classmethod
    def take_turns(cls, rig, name, probed, traced):
        probed.start()
        time.sleep(cls.LEAD_S + (0.7 if name == "slow-start" else 0))
        recording = rig.begin(name, cls.WINDOW_S)
        recording.exception()
        assert probed.pause().errors == 0
        traced.start()
        assert traced.pause().errors == 0
        return recording

    @classmethod
    def read_report(cls, program, path):
        assert program.end(patience_s=120) == 0
        trace = nsys_report.read(path)
        end_ns = int(trace.kernels.end_ns.max())  # a last copy comes later, once a pipeline has drained
        return select(trace, Window(end_ns - int(cls.WINDOW_S * 1e9), end_ns))

    @pytest.fixture(scope="class")
    @classmethod
    def traces(cls, tmp_path_factory, request):
        if not find_nsys():
            pytest.skip("no nsys")
        selected = [item.callspec.params["name"] for item in request.session.items if item.cls is cls]
        folder, seconds = tmp_path_factory.mktemp("planted"), cls.LEAD_S + cls.WINDOW_S
        planted = build_workers(folder, "planted_on_cue")
        nsys = [find_nsys(), "profile", "--trace=cuda,nvtx,osrt", "--sample=none", "--cpuctxsw=none"]
        with Rig(folder) as rig, ThreadPoolExecutor(2 * len(selected)) as pool:
            probed, traced = {}, {}
            for name in reversed(selected):  # PyTorch's take longest to start
                launcher = [*nsys, "--resolve-symbols=false", f"--output={folder / name}"]
                traced[name] = cls.start(planted, name, seconds, launcher)
                probed[name] = cls.start(planted, name, seconds + cls.TAIL_S, env=rig.environment(name))
            try:
                list(pool.map(Workers.ready, [*probed.values(), *traced.values()]))
                list(pool.map(lambda name: rig.begin(name, 0.01).exception(), selected))  # loads CUPTI
                recordings = {
                    name: cls.take_turns(rig, name, probed[name], traced[name]) for name in selected
                }
            except BaseException:
                list(pool.map(Workers.end, traced.values()))
                raise
            finally:
                pool.map(Workers.end, probed.values())
            reports = {
                name: pool.submit(cls.read_report, traced[name], folder / f"{name}.nsys-rep")
                for name in selected
            }
            yield {name: (recordings[name], reports[name]) for name in selected}

    @pytest.mark.parametrize("name", SCENARIOS)
    def test_they_name_the_same_cause(self, traces, name):
        by_probe, by_nsys = (each.result() for each in traces[name])
        reports = [diagnose(kept(by_probe, name)), diagnose(by_nsys)]
        causes = [next((f.cause for f in r.findings if f.severity == "problem"), None) for r in reports]
        busy = [report.gpus[0].busy_fraction for report in reports]
        print(f"{name}: probe {causes[0]} {busy[0]:.1%}, nsys {causes[1]} {busy[1]:.1%}")
        assert causes == [expected(SCENARIOS[name], report).first for report in reports]
        # The time of cudaMalloc differs between processes, and each tool traces its own.
        assert name in (*LAUNCH_BOUND, "alloc-in-loop") or abs(busy[0] - busy[1]) <= 0.03
