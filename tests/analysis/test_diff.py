import pytest
from hypothesis import given, settings, strategies as st

from tests.support.pipeline_trace import analysis_of, archived, pipeline
from tests.support.profiler_files import launch, ncu_details, saved, trtexec_log
from tests.support.trace_builder import TraceBuilder
from warpwatch_analysis.profiles.diff import compare, diff
from warpwatch_runtime.errors import InputError


def traces(before, after, **options):
    return compare(analysis_of(before), analysis_of(after), **options)


def texts(tmp_path, before, after):
    return diff(saved(tmp_path, before, "a"), saved(tmp_path, after, "b"))


def named(changes, name):
    return next(change for change in changes if change.name == name)


def test_a_slower_stage_is_named_with_its_times():
    result = traces(pipeline(200), pipeline(200, tracker=25_000, seed=1))
    assert result.regression
    assert result.headline.startswith("`tracker` takes 2")
    assert " ms a batch, against " in result.headline
    tracker = named(result.stages, "tracker")
    assert (tracker.before_ms, tracker.after_ms) == pytest.approx((4, 25), rel=0.02)
    assert named(result.causes, "cpu_stage: tracker").change_ms == pytest.approx(21, rel=0.03)
    assert not named(result.kernels, "conv").significant


def test_a_slower_kernel_is_named_and_the_reverse_is_no_regression():
    fast, slow = pipeline(), pipeline(kernel=2_600, seed=1)
    assert traces(fast, slow).regression
    assert traces(fast, slow).headline.startswith("`conv` takes 13 ms a batch")
    assert not traces(slow, fast).regression
    assert not traces(fast, slow, threshold=0.5).regression


@settings(max_examples=20)
@given(lengths=st.tuples(st.integers(2, 80), st.integers(2, 80)), seed=st.integers(1, 99), nvtx=st.booleans())
def test_another_run_or_window_of_one_program_is_no_regression(lengths, seed, nvtx):
    assert not traces(pipeline(lengths[0], nvtx=nvtx), pipeline(lengths[1], seed=seed, nvtx=nvtx)).regression


def test_a_peer_with_another_gpu_number_and_thread_id():
    result = traces(pipeline(nvtx=False), pipeline(tracker=9_000, nvtx=False, device=3, tid=777))
    assert result.regression
    cause = named(result.causes, "cpu_stage: thread")
    assert (cause.before_ms, cause.after_ms) == pytest.approx((4, 9), rel=0.05)
    assert result.headline.startswith("A CPU stage (`thread`) leaves the GPU idle for ")


def test_loops_that_are_marked_differently_still_compare():
    assert not traces(pipeline(), pipeline(nvtx=False)).regression
    assert traces(pipeline(), pipeline(tracker=9_000, nvtx=False)).regression


def test_unrelated_programs_compare_by_idle_time_and_say_so():
    result = traces(pipeline(), pipeline(tracker=20_000, name="other", nvtx=False))
    assert result.regression
    assert "share no loop" in result.warnings[0]


def test_more_latency_for_the_same_throughput_is_a_regression():
    def served(threads):
        builder = TraceBuilder()
        for number in range(120):
            at, tid = 10_000 + number * 1_000, 100 + number % threads
            builder.range("request", at + 1_000 - threads * 1_000, threads * 1_000 - 5, tid=tid)
            builder.kernel("conv", at + 100, 800, tid=tid)
        return builder.build()

    result = traces(served(1), served(6))
    assert result.regression
    assert result.headline.startswith("The latency of `request` is ")
    assert not traces(served(6), served(6)).regression


def test_what_cannot_be_compared_is_refused(tmp_path):
    trace = archived(tmp_path, pipeline(5))
    with pytest.raises(InputError, match="a trace with a trtexec result"):
        diff(trace, saved(tmp_path, trtexec_log()))
    with pytest.raises(InputError, match="second trace holds no GPU work"):
        diff(trace, archived(tmp_path, TraceBuilder().build(), "empty"))
    with pytest.raises(InputError, match="no kernel of the same name"):
        texts(tmp_path, ncu_details(launch("a")), ncu_details(launch("b")))


def test_ncu_kernels_compare_launch_for_launch(tmp_path):
    small, large = (
        launch("k", 10, 90, 10, ("Grid Size", "", 200)),
        launch("k", 900, 90, 10, ("Grid Size", "", 9000)),
    )
    before = ncu_details(small, small, large, launch("old"))
    longer = texts(tmp_path, before, ncu_details(small, large, large, large))
    assert not longer.regression
    assert "Only the first profile has old" in longer.warnings[0]
    slower = texts(tmp_path, ncu_details(launch(), launch("b")), ncu_details(launch(), launch("b", 150)))
    assert (slower.regression, slower.headline) == (True, "`b` takes 150 µs a launch, against 100")


def test_scatter_hides_a_change_within_it(tmp_path):
    before, after = (ncu_details(*(launch("k", us + by) for us in (60, 100, 140))) for by in (0, 15))
    assert not texts(tmp_path, before, after).regression


def test_trtexec_runs(tmp_path):
    log = trtexec_log()
    assert not texts(tmp_path, log, log.replace("250 qps", "245 qps")).regression
    slower = trtexec_log("trt10.log", ("250 qps", "167 qps"), ("2.4000", "4.4000"))
    result = texts(tmp_path, log, slower)
    assert (result.regression, result.headline) == (
        True,
        "`stem + relu 1` takes 4.4 ms an inference, against 2.4",
    )
    assert not texts(tmp_path, slower, log).regression
    assert texts(tmp_path, log, log.replace("&&&& PASSED", "&&&& FAILED")).regression


def test_iterations_that_start_in_bursts_do_not_hide_a_slowdown():
    def bursts(period):
        builder = TraceBuilder()
        for number in range(13 * 8):
            at, tid = 1_000 + number // 8 * period + number % 8 * 20, 100 + number % 8
            builder.range("infer", at - 8, 15, tid=tid).kernel("conv", at, period - 200, tid=tid, stream=tid)
        return builder.build()

    (total,) = traces(bursts(10_000), bursts(11_000)).totals
    assert total.significant
    assert total.after_ms / total.before_ms == pytest.approx(1.1, rel=0.005)
