import gzip
import json
from itertools import pairwise

import pytest
from hypothesis import given, strategies as st

from tests.support.pipeline_trace import pipeline
from tests.support.timeline_gap import crowded_trace
from tests.support.trace_builder import TraceBuilder
from warpwatch_analysis.profiles.diagnoses import examine
from warpwatch_analysis.profiles.perfetto import write_perfetto
from warpwatch_analysis.profiles.timeline import MAX_LANES, Timeline
from warpwatch_runtime.errors import InputError


def timeline_of(trace):
    return Timeline(trace, examine(trace))


def lanes(window, label):
    return [lane for lane in window["lanes"] if lane["label"].startswith(label)]


def test_lanes_of_idle_time_streams_and_nested_ranges():
    window = json.loads(json.dumps(timeline_of(pipeline(4)).window()))

    def names(lane):
        return {tuple(window["names"][at]) for at in lane["name"]}

    assert ("cpu_stage: tracker", "idle:cpu_stage") in names(lanes(window, "Idle")[0])
    assert names(lanes(window, "Stream 13")[0]) == {("conv", "kernel")}
    assert [names(lane) for lane in lanes(window, "NVTX")] == [{("batch", "range")}, {("tracker", "range")}]


@given(
    kernels=st.lists(st.tuples(st.integers(10, 5_000), st.integers(1, 400)), min_size=1, max_size=12),
    width=st.integers(1, 300),
)
def test_merging_and_stacking_lose_nothing(kernels, width):
    builder = TraceBuilder()
    for start, length in kernels:
        builder.kernel("k", start, length)
    streams = lanes(timeline_of(builder.build()).window(width_px=width), "Stream")
    assert sum(sum(lane["count"]) for lane in streams) == len(kernels)
    assert sum(sum(lane["busy_ns"]) for lane in streams) == 1000 * sum(length for _, length in kernels)
    for lane in streams:
        spans = zip(lane["start_ns"], lane["end_ns"], strict=True)
        assert all(first[1] <= second[0] for first, second in pairwise(spans))


def test_a_window_grows_with_its_width_and_zooming_unmerges():
    builder = TraceBuilder()
    for number in range(3_000):
        builder.kernel(
            "long" if number == 1 else "short", 10 + number * 10, 12 if number == 9 else 2 + (number == 1)
        )
    timeline = timeline_of(builder.build())
    coarse = timeline.window(width_px=1_000)
    stream = lanes(coarse, "Stream")[0]
    assert len(stream["name"]) <= 1_001
    assert coarse["names"][stream["name"][0]][0] == "long"
    assert lanes(timeline.window(10_000, 40_000), "Stream")[0]["count"] == [1, 1, 1]
    assert sum(len(lane["name"]) for lane in timeline.window(width_px=timeline.widest(500))["lanes"]) <= 500


def test_a_chain_of_overlapping_kernels_takes_two_lanes():
    builder = TraceBuilder()
    for number in range(100):
        builder.kernel("k", 10 + number * 10, 12)
    assert [sum(lane["count"]) for lane in lanes(timeline_of(builder.build()).window(), "Stream")] == [50, 50]


def test_the_thread_that_ends_a_gap_is_never_among_the_hidden_lanes():
    window = timeline_of(crowded_trace(streams=MAX_LANES)).window()
    assert len(window["lanes"]) == MAX_LANES and window["hidden_lanes"] > 0
    assert window["lanes"][0]["label"] == "Idle, by cause"
    assert [lane["label"] for lane in window["lanes"] if lane["group"] == "thread 7"] == [
        "NVTX",
        "CUDA calls",
    ]


def test_empty_and_wrong_windows():
    assert timeline_of(TraceBuilder().build()).window()["lanes"] == []
    timeline = timeline_of(pipeline(2))
    assert not any(lane["name"] for lane in timeline.window(10**12, 10**13)["lanes"])
    for wrong in [(5, 5, 100), (0, 10**30, 100), (0, 5, 0)]:
        with pytest.raises(InputError):
            timeline.window(*wrong)


def test_perfetto_gets_every_event_under_a_named_track(tmp_path):
    trace = pipeline(3, name='a "quoted"\nname')
    write_perfetto(trace, examine(trace), tmp_path / "trace.json.gz")
    events = json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    kernels = [event for event in events if event.get("cat") == "kernel"]
    assert {(event["name"], tracks[event["tid"]]) for event in kernels} == {('a "quoted"\nname', "Stream 13")}
    assert sum(event["dur"] for event in kernels) == pytest.approx(trace.kernels.total_ns / 1e3)
    assert min(event["ts"] for event in kernels) == 1_010
