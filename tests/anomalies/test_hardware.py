"""Faults of cards and links, and what only resembles a fault."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support import fleet_faults as faults
from tests.support.fleet_simulator import HOUR_S, MONDAY_S, Simulator, copied, to_telemetry
from tests.support.fleet_trials import detect
from warpwatch_analysis.telemetry.anomalies.replay import replay
from warpwatch_analysis.telemetry.anomalies.rollups import RolledUp
from warpwatch_analysis.telemetry.anomalies.thresholds import Thresholds
from warpwatch_analysis.telemetry.logs import TextColumn

ONSET_S = MONDAY_S + 2 * HOUR_S + 20


def gpu(hours=9, interval_s=60):
    return Simulator(1, hours, interval_s).steady("train", level=80)[0]


def change(track, metric, usual, value, start_s=ONSET_S, end_s=np.inf):
    track.values[metric] = np.where(track.between(start_s, end_s), value, usual).astype(float)
    return track


@pytest.mark.parametrize(
    ("metric", "usual", "value", "severity", "words"),
    [
        ("nvlinks_up", 18, 12, "critical", "12 of its 18 NVLinks"),
        ("pcie_width", 16, 4, "warning", "4 of its 16 PCIe lanes"),
        ("remap_pending", 0, 1, "warning", "row of memory to remap"),
    ],
)
def test_a_lasting_fault_stays_open_until_it_is_mended(metric, usual, value, severity, words):
    (anomaly,) = detect([change(gpu(), metric, usual, value, end_s=ONSET_S + 5 * HOUR_S)])
    assert (anomaly.kind, anomaly.severity) == ("hardware", severity)
    assert words in anomaly.summary
    assert anomaly.end_s == pytest.approx(ONSET_S + 5 * HOUR_S, abs=180)


def test_a_link_may_narrow_while_the_gpu_idles_and_drop_out_for_a_reset():
    track = change(gpu(), "pcie_width", 16, 1)
    faults.end_job(track, ONSET_S)
    assert detect([track, replace(change(gpu(), "nvlinks_up", 18, 0, end_s=ONSET_S + 60), gpu=1)]) == []


@pytest.mark.parametrize(("errors", "raised"), [(2, 0), (400, 1)])
def test_nvlink_errors_count_when_there_are_many_new_ones(errors, raised):
    assert len(detect([change(gpu(), "nvlink_errors", 5000, 5000 + errors)])) == raised


def test_a_warning_that_becomes_a_lost_gpu_says_so():
    track = change(change(gpu(), "remap_pending", 0, 1), "gpu_lost", 0, 1, start_s=ONSET_S + HOUR_S)
    (anomaly,) = detect([track])
    assert anomaly.severity == "critical" and "off the bus" in anomaly.summary


def with_xids(*codes):
    track = gpu(hours=3, interval_s=5)
    first = track.between(ONSET_S).argmax()
    track.values["xid"] = np.zeros(len(track.times_s))
    track.values["xid"][first : first + len(codes)] = codes
    return [track]


@pytest.mark.parametrize(("codes", "named"), [((79, 154), 79), ((154, 48), 48), ((109, 74, 119), 74)])
def test_every_xid_of_a_minute_is_kept_and_the_cause_is_named(codes, named):
    (anomaly,) = detect(with_xids(*codes))
    assert f"Xid {named}" in anomaly.summary
    assert anomaly.evidence["xids"] == sorted(codes)


def with_xids_at(track, minutes):
    track.values["xid"] = np.zeros(len(track.times_s))
    for minute, code in minutes.items():
        track.values["xid"][track.between(ONSET_S + minute * 60).argmax()] = code
    return [track]


def test_a_graver_xid_is_named_with_the_first_and_outlasts_the_recent_minutes():
    (anomaly,) = detect(with_xids_at(gpu(hours=12), {0: 48, 40: 79, 42: 154, 200: 119}))
    assert "raised Xid 79" in anomaly.summary and "40 minutes earlier, with Xid 48" in anomaly.summary
    assert anomaly.evidence["xids"] == [48, 79, 119, 154]
    assert anomaly.end_s and "Xid 79" not in anomaly.raised.summary


def test_an_xid_after_a_pending_remap_tells_of_both():
    (anomaly,) = detect(with_xids_at(change(gpu(), "remap_pending", 0, 1), {30: 79}))
    assert "Xid 79" in anomaly.summary and "30 minutes earlier, with a row of memory" in anomaly.summary
    assert (anomaly.raised.severity, anomaly.severity) == ("warning", "critical")


@pytest.mark.parametrize(("codes", "severity"), [((63, 154), "warning"), ((63, 64), "critical")])
def test_the_xid_of_a_pending_remap_is_a_warning_too(codes, severity):
    assert [anomaly.severity for anomaly in detect(with_xids(*codes))] == [severity]


def test_a_step_that_holds_the_cards_of_before_and_after_a_reboot_hides_no_missing_card():
    slots = Simulator(2, interval_s=900).steady("train", gpus=3)
    tracks, cards = [], []
    for slot in slots:
        before, after = slot, copied(slot)
        faults.silence(before, ONSET_S + 900)
        faults.silence(after, 0, ONSET_S if slot.gpu < 2 else np.inf)
        tracks += [after, before]
        cards += [slot.gpu + 1] * len(after.times_s) + [slot.gpu] * len(before.times_s)
    uuids = TextColumn(np.array(cards, np.int32), ("GPU-a", "GPU-b", "GPU-c"))
    (anomaly,) = replay(RolledUp(replace(to_telemetry(tracks), tags={"uuid": uuids})), Thresholds())
    assert (anomaly.gpu, anomaly.evidence["missing_card"]) == (0, "GPU-a")


def test_a_programs_own_xids_are_no_hardware_fault():
    assert detect(with_xids(13, 31, 43, 45, 68, 109)) == []


@pytest.mark.parametrize("reboot_s", [180, 1200])
@pytest.mark.parametrize("lost", [0, 1, 2])
def test_after_a_reboot_without_one_card_that_card_is_blamed(lost, reboot_s):
    slots = Simulator(2).steady("train", gpus=4)
    cards = []
    for slot in slots:
        faults.silence(slot, ONSET_S, ONSET_S + reboot_s if slot.gpu < 3 else np.inf)
        cards.append(slot.gpu + (slot.between(ONSET_S) & (slot.gpu >= lost)))
        slot.values["ecc_uncorrected"] = 7.0 * (cards[-1] == 3)  # an old count, which moves with its card
    telemetry = to_telemetry(slots)
    uuids = TextColumn(np.concatenate(cards).astype(np.int32), tuple(f"GPU-{name}" for name in "abcd"))
    anomalies = replay(RolledUp(replace(telemetry, tags={**telemetry.tags, "uuid": uuids})), Thresholds())
    (lasting,) = [anomaly for anomaly in anomalies if anomaly.end_s is None]
    assert (lasting.gpu, lasting.evidence["missing_card"]) == (lost, uuids.names[lost])
    assert len(anomalies) == (2 if reboot_s > 360 else 1)  # A long reboot is an outage too.


def test_a_silence_ends_with_the_first_sample_after_it():
    track = gpu()
    faults.silence(track, ONSET_S, ONSET_S + 20 * 60)
    (anomaly,) = detect([track])
    before, after = track.times_s[track.between(0, ONSET_S)][-1], track.times_s[track.between(ONSET_S)][0]
    assert (anomaly.start_s, anomaly.end_s) == pytest.approx((before, after), abs=1)


def test_where_polls_are_lost_in_bursts_only_a_long_outage_is_raised():
    tracks, chance = Simulator(4, hours=24).steady("cameras", hosts=6), np.random.default_rng(4)
    for track in tracks:
        for start_s in chance.uniform(MONDAY_S, MONDAY_S + 24 * HOUR_S, 25):
            faults.silence(track, start_s, start_s + 60 * chance.geometric(0.2))
    faults.silence(tracks[2], MONDAY_S + 12 * HOUR_S, MONDAY_S + 15 * HOUR_S)
    assert [each.host for each in detect(tracks) if each.start_s > MONDAY_S + HOUR_S] == ["cameras-2"]


def test_short_jobs_that_are_polled_seldom_are_no_leak():
    track = gpu(hours=6, interval_s=900)
    track.workload = ""
    track.values["mem_used_mib"][:], track.values["util_pct"][:] = 0, 0
    track.values["mem_used_mib"][10:16] = 3000, 12_000, 22_000, 31_000, 42_000, 52_000
    track.values["util_pct"][10:16] = 90, 0, 0, 95, 0, 85
    assert detect([track]) == []


def test_a_server_that_loads_after_a_job_and_waits_has_not_hung():
    track = gpu()
    faults.end_job(track, ONSET_S)
    track.values["mem_used_mib"][track.between(ONSET_S + 900)] = 40_000
    track.values["util_pct"][track.between(ONSET_S + 900, ONSET_S + 960)] = 70
    assert detect([track]) == []


def broken(tracks, *faults_of_each, apart_s=0):
    for n, (track, fault) in enumerate(zip(tracks, faults_of_each, strict=True)):
        change(track, *fault, start_s=ONSET_S + n * apart_s)
    return tracks


LOST, ECC, NARROW = ("gpu_lost", 0, 1), ("ecc_uncorrected", 0, 1318), ("pcie_width", 16, 4)


@pytest.mark.parametrize("apart_s", [0, 90])
def test_only_hosts_with_the_same_fault_share_an_anomaly(apart_s):
    tracks = broken(
        Simulator(1, 3).steady("serve", hosts=6), LOST, ECC, ECC, ECC, NARROW, ECC, apart_s=apart_s
    )
    found = [(each.evidence["metric"], len(each.members)) for each in detect(tracks) if not each.merged_into]
    assert sorted(found) == [("ecc_uncorrected", 4), ("gpu_lost", 1), ("pcie_width", 1)]


def test_the_unlike_faults_of_one_host_are_each_named():
    (anomaly,) = detect(broken(Simulator(1, 3).steady("train", gpus=4), LOST, ECC, NARROW, ECC))
    assert (anomaly.gpu, len(anomaly.members)) == (None, 4)
    assert [anomaly.summary.count(words) for words in ("off the bus", "ECC", "PCIe")] == [1, 1, 1]
