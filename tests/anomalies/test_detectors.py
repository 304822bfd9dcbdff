"""Each kind is found, in time and once, and what only resembles it is left alone."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support import fleet_faults as faults
from tests.support.fleet_simulator import HOUR_S, MONDAY_S, Simulator, to_telemetry
from tests.support.fleet_trials import detect
from warpwatch_analysis.telemetry.anomalies.replay import replay
from warpwatch_analysis.telemetry.anomalies.rollups import RolledUp
from warpwatch_analysis.telemetry.anomalies.thresholds import Thresholds
from warpwatch_analysis.telemetry.evidence import FIELDS
from warpwatch_analysis.telemetry.logs import TextColumn

ONSET_S = MONDAY_S + 3 * HOUR_S + 20
BARE = ("model", "workload", "clock_events", "sm_active_pct", "mem_total_mib")


def only(anomalies):
    assert len(anomalies) == 1, [anomaly.summary for anomaly in anomalies]
    return anomalies[0]


FAULTS = {
    "utilization_drop": (faults.slow_down, 20),
    "idle_allocated": (faults.hang, 45),
    "hollow_busy": (faults.spin, 30),
    "throttled": (faults.overheat, 15),
    "silent": (faults.silence, 10),
    "frozen": (faults.freeze, 60),
    "hardware": (faults.break_hardware, 2),
}


@pytest.mark.parametrize("interval_s", [15, 60, 900])
@pytest.mark.parametrize("kind", FAULTS)
def test_a_fault_is_raised_once_and_resolves(kind, interval_s):
    plant, limit_minutes = FAULTS[kind]
    tracks = Simulator(1, hours=11, interval_s=interval_s).steady("cameras", gpus=2, level=70)
    plant(tracks[1], ONSET_S, ONSET_S + 3 * HOUR_S)
    anomaly = only(detect(tracks))
    assert (anomaly.kind, anomaly.host, anomaly.gpu, anomaly.workload) == (kind, "cameras-0", 1, "cameras")
    assert abs(anomaly.start_s - ONSET_S) <= 2 * max(interval_s, 60)
    assert 0 < anomaly.detected_s - ONSET_S <= max(60 * limit_minutes, 7 * interval_s * (interval_s > 60))
    assert -HOUR_S / 4 <= anomaly.end_s - (ONSET_S + 3 * HOUR_S) <= HOUR_S
    assert {"metric", "value", "expected"} <= anomaly.evidence.keys()


@pytest.mark.parametrize("second", [1, 25, 50])
@pytest.mark.parametrize(
    ("kind", "limit_s"), [("silent", 120), ("throttled", 120), ("hardware", 120), ("utilization_drop", 300)]
)
def test_samples_every_second_raise_it_within_minutes(kind, limit_s, second):
    tracks, onset_s = Simulator(2, hours=0.3, interval_s=1).steady("cameras", gpus=2), MONDAY_S + 360 + second
    FAULTS[kind][0](tracks[0], onset_s)
    anomaly = only(detect(tracks))
    assert anomaly.kind == kind
    assert anomaly.detected_s - onset_s <= limit_s


@pytest.mark.parametrize(("interval_s", "without"), [(60, ()), (60, BARE), (600, ()), (900, BARE)])
def test_a_healthy_fleet_raises_nothing(interval_s, without):
    assert detect(Simulator(3, 16 if interval_s == 60 else 60, interval_s).fleet(), without) == []


@pytest.mark.parametrize("kept", ["util_pct", "mem_used_mib", "temp_c", "sm_clock_mhz", "power_w"])
def test_one_column_is_enough_to_run(kept):
    tracks = Simulator(4).steady("cameras", hosts=2)
    faults.silence(tracks[0], ONSET_S)
    without = {"model", "workload", *tracks[0].values} - {kept}
    assert only(detect(tracks, without)).kind == "silent"


def test_a_gpu_that_was_always_low_is_compared_with_its_peers():
    tracks = Simulator(5).steady("cameras", hosts=6, level=80)
    faults.slow_down(tracks[2], 0)
    anomaly = only(detect(tracks))
    assert (anomaly.kind, anomaly.host) == ("low_vs_peers", "cameras-2")
    assert anomaly.evidence["value"] == pytest.approx(36, abs=5)
    assert anomaly.evidence["expected"] == pytest.approx(80, abs=5)
    assert len(anomaly.peers) == 3
    assert not set(anomaly.peers) & set(anomaly.members)


def test_another_model_is_no_peer():
    tracks = Simulator(5).steady("cameras", hosts=6, level=80)
    faults.slow_down(tracks[2], 0)
    tracks[2].model = "H200"
    assert detect(tracks) == []


@pytest.mark.parametrize("without", [(), BARE, (*BARE, "mem_used_mib")])
def test_a_job_that_ends_is_no_anomaly(without):
    tracks = Simulator(6).training("train", hosts=2)
    for track in tracks[:3]:
        faults.end_job(track, ONSET_S)
    assert detect(tracks, without) == []


def test_a_lighter_job_is_no_drop():
    (track,) = Simulator(6).steady("cameras", level=85)
    faults.slow_down(track, ONSET_S)
    track.values["mem_used_mib"][track.between(ONSET_S)] /= 2
    assert detect([track], BARE) == []


@pytest.mark.parametrize("at_night", [faults.slow_down, faults.hang])
def test_what_happens_every_night_is_raised_only_on_the_first(at_night):
    (track,) = Simulator(7, hours=96, interval_s=120).steady("shop", level=75)
    for day in range(4):
        at_night(track, MONDAY_S + (24 * day + 18.5) * HOUR_S, MONDAY_S + (24 * day + 30) * HOUR_S)
    assert only(detect([track])).start_s < MONDAY_S + 24 * HOUR_S


def test_a_drop_at_the_daily_peak_is_found_although_nights_are_lower():
    (track,) = Simulator(8, hours=72).service("ranker")
    peak_s = track.times_s[
        np.convolve(track.values["util_pct"], np.ones(240), "same")[-1500:-60].argmax() - 1500
    ]
    faults.slow_down(track, peak_s, to=0.5)
    assert 0 < only(detect([track])).detected_s - peak_s <= 1200


def test_a_slide_over_hours_is_found():
    (track,) = Simulator(9, hours=36, interval_s=120).steady("cameras", level=85)
    track.values["util_pct"] *= np.interp(track.times_s - MONDAY_S, [20 * HOUR_S, 30 * HOUR_S], [1, 0.45])
    anomaly = only(detect([track]))
    assert anomaly.kind == "utilization_drop"
    assert anomaly.detected_s < MONDAY_S + 30 * HOUR_S


def test_the_power_cap_is_not_throttling():
    (track,) = Simulator(10).training("train", gpus=1)
    track.values["sm_clock_mhz"][track.between(ONSET_S)] *= 0.75
    assert detect([track]) == []
    assert detect([track], BARE) == []


def test_throttling_is_told_from_heat_and_clock_alone():
    tracks = Simulator(10).training("train")
    faults.overheat(tracks[3], 0)
    anomaly = only(detect(tracks, BARE))
    assert (anomaly.kind, anomaly.gpu, anomaly.evidence["reason"]) == ("throttled", 3, "heat")


def test_hot_memory_is_heat_though_the_chip_is_cool():
    tracks = Simulator(10).training("train")
    faults.overheat(tracks[3], ONSET_S, to=0.75)
    tracks[3].values |= {"mem_temp_c": tracks[3].values["temp_c"] + 7, "temp_c": tracks[2].values["temp_c"]}
    anomaly = only(detect(tracks, ("clock_events",)))
    assert (anomaly.kind, anomaly.gpu, anomaly.evidence["reason"]) == ("throttled", 3, "heat")
    assert "with its memory at 95 °C" in anomaly.summary


def test_a_leak_under_a_saw_tooth_says_when_memory_runs_out():
    (track,), full_s = Simulator(11, hours=16).training("train", gpus=1), MONDAY_S + 15 * HOUR_S
    faults.leak(track, ONSET_S, full_s)
    anomaly = only(detect([track]))
    assert anomaly.kind == "memory_leak"
    assert full_s - anomaly.detected_s > 8 * HOUR_S
    assert anomaly.evidence["hours_left"] == pytest.approx((full_s - anomaly.detected_s) / HOUR_S, rel=0.3)
    assert f"climbed {FIELDS['mib_per_hour'].write(anomaly.evidence['mib_per_hour'])}" in anomaly.summary


def test_a_leak_that_takes_days_is_found():
    (track,), full_s = Simulator(11, hours=130, interval_s=300).steady("cameras"), MONDAY_S + 125 * HOUR_S
    faults.leak(track, ONSET_S, full_s)
    assert full_s - only(detect([track])).detected_s > 48 * HOUR_S


def test_a_bigger_job_is_no_leak():
    (track,) = Simulator(11, hours=10).steady("cameras")
    for hour in (3, 4.2, 6):
        track.values["mem_used_mib"][track.between(MONDAY_S + hour * HOUR_S)] += 12_000
    assert detect([track]) == []


def test_a_saturated_gpu_that_never_changed_is_not_frozen():
    (track,) = Simulator(12).steady("train")
    track.values["util_pct"][:], track.values["temp_c"][:] = 100, 71
    assert detect([track], (*BARE, "power_w", "sm_clock_mhz")) == []


def test_an_old_ecc_count_is_not_news_but_a_rise_is():
    (track,) = Simulator(13).steady("cameras")
    track.values["ecc_uncorrected"][:] = 2
    assert detect([track]) == []
    track.values["ecc_uncorrected"][track.between(ONSET_S)] = 3
    assert only(detect([track])).evidence["metric"] == "ecc_uncorrected"


def test_thresholds_switch_things_off():
    (track,) = Simulator(13).steady("cameras")
    faults.break_hardware(track, ONSET_S)
    assert "Xid 79" in only(detect([track])).summary
    assert detect([track], ignored_xids=(79,)) == []
    assert detect([track], disabled=("hardware",)) == []


def test_a_gpu_that_was_never_cool_is_compared_with_its_hosts_others():
    tracks = Simulator(14, hours=1).steady("cameras", gpus=3)
    faults.overheat(tracks[0], 0)
    for track in tracks:
        track.workload = f"job-{track.gpu}"
    anomaly = only(detect(tracks, ("clock_events",)))
    assert (anomaly.kind, anomaly.gpu, anomaly.evidence["expected"]) == ("throttled", 0, 1410)


def test_a_lower_power_mode_is_not_throttling():
    (track,) = Simulator(15).steady("cameras", level=90)
    track.values["sm_clock_mhz"][track.between(ONSET_S)] /= 2
    telemetry = to_telemetry([track], ("clock_events",))
    assert only(replay(RolledUp(telemetry), Thresholds())).evidence["reason"] == "hardware slowdown"
    modes = TextColumn(track.between(ONSET_S).astype(np.int32), ("MAXN", "15W"))
    changed = RolledUp(replace(telemetry, tags={"power_mode": modes}))
    assert only(replay(changed, Thresholds())).kind == "power_mode"


def test_a_dip_that_passed_before_is_raised_again_only_if_it_lasts():
    (track,) = Simulator(16, hours=20).steady("train", level=90)
    for hour, minutes in ((3, 25), (8, 25), (13, 120)):
        faults.slow_down(track, MONDAY_S + hour * HOUR_S, MONDAY_S + hour * HOUR_S + 60 * minutes)
    assert [round((anomaly.start_s - MONDAY_S) / HOUR_S) for anomaly in detect([track])] == [3, 13]
