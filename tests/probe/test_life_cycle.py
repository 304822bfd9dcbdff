"""The real probe and tool, with stand-ins for CUDA and CUPTI, under the sanitizers and on aarch64."""

import signal
import socket
import time
from pathlib import Path

import pytest

from tests.support import aarch64
from tests.support.probe_rig import Rig
from tests.support.probe_standin import DETACHED, RECORDING, RESIDENT, Program, build
from tests.support.waiting import until
from warpwatch_agent.capture.failure import CaptureFailure
from warpwatch_agent.capture.tool import Risk
from warpwatch_analysis.profiles.readers import probe
from warpwatch_proto import probe_wire as wire

LONG_S = 300
EMULATED = pytest.param("aarch64", marks=aarch64.needs("qemu-aarch64", aarch64.COMPILER))


@pytest.fixture(scope="module", params=["address,undefined", "thread", EMULATED])
def built(request, tmp_path_factory):
    if request.param == "aarch64":
        return build(tmp_path_factory.mktemp("standin"), compiler=aarch64.COMPILER)
    return build(tmp_path_factory.mktemp("standin"), request.param)


@pytest.fixture
def rig(tmp_path):
    with Rig(tmp_path) as rig:
        yield rig


@pytest.fixture
def program(built, rig):
    with Program(built, rig.run_dir) as program:
        yield program


def names(trace, column):
    return {trace.strings[index] for index in column}


def reach(program, state):
    until(lambda: program.do("state") == state)


def failure_of(recording):
    with pytest.raises(CaptureFailure) as caught:
        recording.result()
    return caught.value


def good_trace(rig, workload="demo"):
    """On a loaded machine a short window can pass without the program getting a turn."""

    def attempt():
        try:
            trace = rig.trace(workload, 0.05)
        except CaptureFailure as failure:
            if failure.cause not in ("no_cuda_events", "target_exited"):
                raise
            return None
        return trace if len(trace.kernels) > 10 else None

    return until(attempt)


def trace_of_burst(rig, program, *command):
    """A window during which the program does `command`, then launches until the size limit ends it."""
    recording = rig.begin("demo", LONG_S, preset="light", max_bytes=8 * 2**20)
    until(lambda: program.do("launch", 3000) or any(rig.folder.glob("*/*.wwprobe")))
    program.do(*command)
    until(lambda: program.do("launch", 3000) or recording.done())
    return probe.read(recording.result().data)


def test_asleep_it_has_not_loaded_cupti(rig, program):
    program.do("worker")
    rig.target("demo")
    assert "libcupti" not in Path(f"/proc/{program.process.pid}/maps").read_text()


def test_every_window_has_kernels_calls_ranges_and_thread_states(rig, program):
    program.do("worker", 8)
    for _ in range(5):
        trace = good_trace(rig)
        assert program.do("state") == DETACHED
        assert names(trace, trace.kernels.name) == {"void demo::scale<float>(float*)"}
        assert set(trace.kernels.blocks) == {8}
        in_window = trace.calls.start_ns >= 0  # a query can slip in while the probe attaches
        assert names(trace, trace.calls.name[in_window]) == {"cudaLaunchKernel_v7000"}
        ranges = set(zip(trace.ranges.domain, trace.ranges.name, strict=True))
        assert {(trace.strings[domain], trace.strings[name]) for domain, name in ranges} == {
            ("", "step"),
            ("", "främe \U0001f39e"),
            ("pipeline", "infer"),
        }
        assert {trace.thread_names[program.process.pid, tid] for tid in trace.calls.tid} == {"worker"}
        assert trace.default_streams == {(program.process.pid, 7)}
        assert trace.devices[0].uuid == "GPU-abababab-abab-abab-abab-abababababab"
        assert not trace.dropped_records
    assert set(trace.calls.tid) <= set(trace.thread_states.tid)


def test_processes_of_one_workload_make_one_trace(built, rig, program):
    with Program(built, rig.run_dir) as second, Program(built, rig.run_dir, "other") as other:
        for each in (program, second, other):
            each.do("worker", 2)
        until(lambda: set(good_trace(rig).kernels.pid) == {program.process.pid, second.process.pid})
        assert "libcupti" not in Path(f"/proc/{other.process.pid}/maps").read_text()


def test_it_detaches_from_a_program_that_makes_no_call(rig, program):
    assert failure_of(rig.begin("demo", 0.02)).cause == "no_cuda_events"
    assert program.do("state") == DETACHED


@pytest.mark.parametrize("variables", [{"STANDIN_VERSION": "20"}, {"WARPWATCH_STAY_ATTACHED": "1"}])
def test_it_stays_switched_off_where_detaching_is_unsafe(built, rig, variables):
    with Program(built, rig.run_dir, **variables) as program:
        program.do("worker", 2)
        good_trace(rig)
        assert program.do("state") == RESIDENT
        assert "switched off" in rig.record("demo", 0.3).warnings[0]


def test_it_stays_once_it_has_detached_as_often_as_it_may(built, rig):
    with Program(built, rig.run_dir, WARPWATCH_MAX_DETACHES="2") as program:
        states = [rig.begin("demo", 0.01).exception() and program.do("state") for _ in range(4)]
    assert states == [DETACHED, DETACHED, RESIDENT, RESIDENT]


@pytest.mark.parametrize("ending", ["cancel", "exit"])
def test_a_look_for_a_persistent_kernel_that_is_cut_short_does_not_attach(built, rig, ending):
    with Program(built, rig.run_dir, STANDIN_DRAWS="1") as program:
        program.do("persist")
        recording = rig.begin("demo", LONG_S, risk=Risk("Looking."))
        if ending == "cancel":
            rig.targets()  # by which time the request is on its way
            recording.cancel()
            until(lambda: rig.begin("demo", 1, risk=Risk("Looking.")).exception().cause == "may_deadlock")
    assert recording.cancelled() or failure_of(recording).cause in ("target_exited", "may_deadlock")


@pytest.mark.parametrize(
    ("variables", "cause", "words"),
    [
        ({"STANDIN_TAKEN": "1"}, "profiler_busy", "another profiler"),
        ({"STANDIN_BROKEN": "1"}, "tool_failed", "only to administrators"),
        ({"STANDIN_DRIVER": "11080"}, "tool_missing", "CUDA 11.8"),
    ],
)
def test_it_stands_aside_and_says_why(built, rig, variables, cause, words):
    with Program(built, rig.run_dir, **variables) as program:
        program.do("worker")
        for _ in range(2):
            failure = failure_of(rig.begin("demo", LONG_S))
            assert (failure.cause, words in str(failure)) == (cause, True)
            assert program.do("state") == DETACHED


def state_after_a_window_with(rig, program, command):
    recording = rig.begin("demo", LONG_S)
    reach(program, RECORDING)
    program.do(command)
    recording.cancel()
    until(lambda: program.do("state") != RECORDING)
    return program.do("state")


def test_a_call_that_never_returns_does_not_keep_it_attached(rig, program):
    state_after_a_window_with(rig, program, "stick")
    reach(program, DETACHED)
    program.do("unstick")


def test_it_detaches_between_the_launches_of_graphs(rig, program):
    program.do("replayer", 3)
    program.do("worker", 2)
    for _ in range(3):
        good_trace(rig)  # The stand-in aborts if a graph's launch straddles the detach.
    assert program.do("state") == DETACHED


@pytest.mark.parametrize("command", ["make-graph", "launch-graph"])
def test_it_stays_for_good_after_a_new_graph_or_one_whose_thread_it_cannot_catch(rig, program, command):
    assert state_after_a_window_with(rig, program, command) == RESIDENT
    program.do("worker")
    good_trace(rig)
    assert state_after_a_window_with(rig, program, "launch") == RESIDENT


def test_nothing_is_traced_if_a_graph_was_begun_as_cupti_came(built, rig):
    with Program(built, rig.run_dir, STANDIN_DRAWS="1", STANDIN_RACES="1") as program:
        program.do("worker")
        failure = failure_of(rig.begin("demo", LONG_S))
        assert (failure.cause, "CUPTI stays" in str(failure)) == ("unsafe_to_attach", True)
        assert program.do("state") == RESIDENT
        good_trace(rig)


def test_where_it_stays_it_knows_of_a_graph_that_is_long_in_the_making(rig, program):
    assert state_after_a_window_with(rig, program, "make-graph") == RESIDENT
    program.do("worker")
    good_trace(rig)
    program.do("begin-graph")
    assert failure_of(rig.begin("demo", LONG_S)).cause == "unsafe_to_attach"
    program.do("end-graph")
    good_trace(rig)


@pytest.mark.parametrize("ends", [True, False])
def test_a_window_waits_a_while_for_a_graph_to_be_finished(rig, program, ends):
    recording = rig.begin("demo", LONG_S)
    reach(program, RECORDING)
    program.do("begin-graph")
    recording.cancel()
    time.sleep(0.3)
    assert program.do("state") == RECORDING
    program.do("end-graph", int(ends))
    reach(program, RESIDENT)


def test_it_does_not_attach_to_collectives_within_one_process(built, rig):
    with Program(built, rig.run_dir, STANDIN_GPUS="2") as program:
        program.do("worker")
        assert len(good_trace(rig).devices) == 2
        assert program.do("nccl") == 0
        assert failure_of(rig.begin("demo", LONG_S)).cause == "unsafe_to_attach"


def test_a_program_can_forbid_attaching(built, rig):
    with Program(built, rig.run_dir, WARPWATCH_NEVER_ATTACH="true") as program:
        program.do("worker")
        assert "WARPWATCH_NEVER_ATTACH" in rig.target("demo").obstacle
        assert "WARPWATCH_NEVER_ATTACH" in str(failure_of(rig.begin("demo", LONG_S)))
        assert "libcupti" not in Path(f"/proc/{program.process.pid}/maps").read_text()


@pytest.mark.parametrize("value", ["", "0"])
def test_an_empty_value_or_zero_forbids_nothing(built, rig, value):
    with Program(built, rig.run_dir, WARPWATCH_NEVER_ATTACH=value) as program:
        program.do("worker")
        assert not rig.target("demo").obstacle and good_trace(rig)


def test_a_cancelled_capture_detaches(rig, program):
    program.do("worker", 2)
    recording = rig.begin("demo", LONG_S)
    reach(program, RECORDING)
    recording.cancel()
    reach(program, DETACHED)
    good_trace(rig)


def test_it_outlives_its_agent_and_finds_the_next(rig, program):
    program.do("worker", 2)
    rig.begin("demo", LONG_S)
    reach(program, RECORDING)
    rig.stop()
    reach(program, DETACHED)
    rig.start()
    good_trace(rig)


def test_a_probe_that_leaves_a_stalled_agent_is_not_said_to_have_exited(rig, program):
    recording = rig.begin("demo", LONG_S)
    reach(program, RECORDING)
    with rig.stalled():
        until(lambda: program.do("launch", 200) or program.do("state") == DETACHED)
    assert "still runs" in str(failure_of(recording))


@pytest.mark.parametrize("ending", ["exit", "exec", "kill"])
def test_a_program_that_ends_mid_capture(rig, program, ending):
    program.do("worker", 4)
    recording = rig.begin("demo", LONG_S)
    reach(program, RECORDING)
    if ending == "exec":
        program.process.stdin.write("exec 1\n")
        recording.exception()
    if ending == "kill":
        program.expected_status = -signal.SIGKILL
        program.process.kill()
    program.end()
    assert failure_of(recording).cause == "target_exited"
    until(lambda: not rig.targets())


def test_the_agent_is_not_blamed_for_an_exec_into_another_cuda_program(built, rig, program):
    if aarch64.needs_emulator(built / "program"):
        pytest.skip("an emulated program can start another only through binfmt_misc")
    recording = rig.begin("demo", LONG_S)
    reach(program, RECORDING)
    program.process.stdin.write("become-another 1\n")
    assert failure_of(recording).cause == "target_exited"
    program.do("worker")
    good_trace(rig)


def test_a_forked_child_takes_nothing_along(rig, program):
    program.do("worker", 2)
    trace = trace_of_burst(rig, program, "fork", 5)
    assert program.do("fork") == 0
    assert "child" not in trace.strings
    assert "size limit" in trace.warnings[-1]


def test_the_programs_signals_are_its_own(rig, program):
    rig.target("demo")
    assert program.do("signal", 20) == 0


def test_misused_nvtx_does_no_harm(rig, program):
    trace = trace_of_burst(rig, program, "misuse", 10)
    assert (len(trace.ranges), names(trace, trace.ranges.name)) == (30, {""})


def test_names_registered_early_outlast_a_full_registry(rig, program):
    program.do("register", 9000)
    program.do("worker", 2)
    trace = good_trace(rig)
    assert "infer" in names(trace, trace.ranges.name)


def test_dropped_nvtx_calls_are_counted(rig, program):
    trace = trace_of_burst(rig, program, "flood", 5000)
    assert trace.dropped_records > 0
    assert len(trace.ranges) < 5000
    assert "NVTX calls were dropped" in trace.warnings[0]


def test_dropped_records_are_counted_and_cut_from_the_trace(built, rig):
    with Program(built, rig.run_dir, STANDIN_HOARDS="1") as program:
        program.do("worker", 8)
        traces = (rig.trace("demo", seconds, preset="light") for seconds in (0.5, 2, 8, 30))
        trace = next(trace for trace in traces if trace.dropped_records and len(trace.kernels))
    assert f"{trace.dropped_records:,} records were dropped" in trace.warnings[0]
    assert len(trace.kernels) <= 512
    assert trace.kernels.end_ns.max() <= trace.dropped.start_ns[0]


class TestAgainstAnAgentThatMisbehaves:
    @pytest.fixture
    def server(self, tmp_path):
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(str(tmp_path / "probe.sock"))
            server.listen()
            server.settimeout(60)
            yield server

    @pytest.fixture
    def program(self, built, server, tmp_path):
        with Program(built, tmp_path, SECRET="hunter2") as program:
            yield program

    @staticmethod
    def answer(server):
        connection, _ = server.accept()
        connection.settimeout(60)
        hello = wire.frame(wire.Frame.HELLO, b"WWPR\1\0\0\0demo")
        assert connection.recv(len(hello), socket.MSG_PEEK)
        assert connection.makefile("rb").read(len(hello)) == hello
        return connection

    @staticmethod
    def request(magic=wire.MAGIC, version=wire.VERSION, window_ms=LONG_S * 1000):
        return wire.REQUEST.pack(magic, version, window_ms, 0, 2**40)

    def test_nonsense_is_hung_up_on(self, server, program):
        wrong = ({"magic": b"GET "}, {"version": 2}, {"window_ms": 0}, {"window_ms": 2**32 - 1})
        for request in (self.request(**fields) for fields in wrong):
            with self.answer(server) as connection:
                connection.sendall(request)
                assert connection.recv(100) == b""
        assert "libcupti" not in Path(f"/proc/{program.process.pid}/maps").read_text()

    def test_one_that_stops_reading_is_left(self, server, program):
        with self.answer(server) as connection:
            connection.sendall(self.request())
            reach(program, RECORDING)
            until(lambda: program.do("launch", 200) or program.do("state") == DETACHED)
            self.answer(server).close()

    def test_one_that_talks_out_of_turn_is_left(self, server, program):
        with self.answer(server) as connection:
            connection.sendall(self.request())
            reach(program, RECORDING)
            connection.sendall(b"?")
            reach(program, DETACHED)

    def test_the_environment_is_not_sent(self, server, program):
        program.do("worker")
        with self.answer(server) as connection:
            connection.sendall(self.request(window_ms=50))
            received = b""
            while not received.endswith(wire.frame(wire.Frame.DETACHED, b"\1\0\0\0")):
                received += connection.recv(2**16)
        assert b"Stand-in" in received
        assert b"hunter2" not in received
