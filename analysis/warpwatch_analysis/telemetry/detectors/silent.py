"""No samples, or only empty ones, from a GPU that was sending them regularly.

The wait follows the GPU's own interval, so that one missed poll is nothing. Time in which the collector
was not listening does not count, and a host that still sends heartbeats gets longer, as it may be
sending its backlog first. A host that came and went within minutes, as pods do, is not missed, and nor
is one that was shut down cleanly.

A host that boots without one of its cards numbers the rest anew. Then the last index falls silent, and
the card to blame is the one whose UUID has gone.
"""

from dataclasses import replace

import numpy as np

from warpwatch_analysis.telemetry.anomalies.fleet import Ints, Mask
from warpwatch_analysis.telemetry.anomalies.gaps import routine_gap_s
from warpwatch_analysis.telemetry.anomalies.history import HOUR_S, FleetView, History, Moment
from warpwatch_analysis.telemetry.anomalies.series import at_minutes
from warpwatch_analysis.telemetry.detectors import Kind
from warpwatch_analysis.telemetry.detectors.detector import SO_FAR, Detector, Symptom, symptom

KIND: Kind = "silent"
_SHORTEST_SHARE = 1 / 7  # The densest samples need only this share of the wait.
_ALIVE_S = 45  # An agent that missed three heartbeats is not connected.
_RECONNECT_S = 180  # Agents back off for this long while the collector is away.
_BACKLOG_S = 300  # A connected agent may be sending older samples first.
_LONG_BACKLOG_S = 1800  # After an outage, the whole fleet sends its backlog at once.
_ESTABLISHED_SAMPLES = 20  # A host that sent fewer samples may be a short-lived pod.
_FULL_WAIT_INTERVAL_S = 30  # Samples that are denser than this shorten the wait.
_MISSED_INTERVALS = 3.5  # Up to three missed polls are not yet silence.
_RELAPSE_S = 120  # A shorter gap is only a late rollup.
_ESTABLISHED_POLLS = 4  # Over an hour, this many sparse samples show their interval.


def screen(view: FleetView) -> Mask:
    last = view.last_sampled
    quiet = np.arange(last.shape[1]) - last
    second = at_minutes(last, last - 1)
    third = at_minutes(last, second - 1)
    polled = at_minutes(view.fleet.minutes.samples, second) == 1
    usual_gap = np.minimum(last - second, second - third) * polled
    result: Mask = (quiet >= 2 * usual_gap) & ~view.sampled
    return result


def overdue(moment: Moment) -> Ints:
    """The GPUs that have been quiet for the shortest of the waits.

    Within a minute, the screen alone would name every GPU whose latest samples are not rolled up yet.
    """
    minutes, gpus = moment.fleet.minutes, moment.fleet.gpus
    latest = np.maximum(moment.view.last_sampled[:, moment.minutes.stop - 1], 0)
    offsets_s = 0 if minutes.last_offset_s is None else minutes.last_offset_s[np.arange(len(gpus)), latest]
    quiet_s = moment.now_s - minutes.start_s - 60 * latest - offsets_s
    rows = np.flatnonzero(~(quiet_s < moment.thresholds.silent_minutes * 60 * _SHORTEST_SHARE))
    excused = np.array([_alive(moment, gpus[row].host) for row in rows.tolist()], bool)
    return np.delete(rows, excused & (quiet_s[rows] < _BACKLOG_S))


def examine(history: History, early: bool) -> Symptom | None:
    fleet, now_s = history.moment.fleet, history.moment.now_s
    if history.gpu.host in fleet.stopped:
        return None
    heard_s = fleet.heartbeats_s.get(history.gpu.host)
    if len(history):
        last_s, interval_s = float(history.times_s[-1]), history.interval_s
    elif heard_s is not None and (hours := _sampled_hours(history)).any():
        # It stopped during a long outage of the collector.
        last_s, interval_s = float(history.hour_starts_s[hours][-1]) + HOUR_S, 60
    else:
        return None
    usual_wait_s = history.thresholds.silent_minutes * 60
    wait_s = max(
        usual_wait_s * min(max(interval_s / _FULL_WAIT_INTERVAL_S, _SHORTEST_SHARE), 1),
        _MISSED_INTERVALS * interval_s,
    )
    alive = _alive(history.moment, history.gpu.host)
    if early:
        wait_s = max(wait_s / 2, 2 * interval_s)
    if now_s - last_s < max(wait_s, _BACKLOG_S * alive):
        return None
    if last_s < fleet.listening_since_s > now_s - wait_s - (_LONG_BACKLOG_S if alive else _RECONNECT_S):
        return None
    if heard_s is None and not _established(history):
        return None
    if history.cards and history.cards[-1].uuid in _cards_since(history, last_s):
        return _missing_card(history, last_s)
    if not (alive or history.dense) and now_s - last_s < routine_gap_s(history) / (2 if early else 1):
        return None
    empty = _sends_empty_samples(history)
    clause = f"has sent {'only empty' if empty else 'no'} samples for {SO_FAR}"
    return symptom(
        KIND,
        history,
        last_s,
        clause + (", although its agent was connected." if alive else "."),
        badness=now_s - last_s,
        metric=None,
        value=now_s - last_s,
        expected=interval_s,
        agent_connected=alive,
    )


def _missing_card(history: History, last_s: float) -> Symptom | None:
    """This GPU's card reports under another index, so another card has gone."""
    present = _cards_since(history, last_s)
    before = [(gpu, _card_at(gpu, last_s)) for gpu in _gpus_of_host(history)]
    gone = [(gpu, uuid) for gpu, uuid in before if uuid and uuid not in present]
    moved = [gpu.row for gpu, uuid in before if uuid in present and not _reports_since(gpu, last_s)]
    if history.row not in moved[: len(gone)]:
        return None
    gpu, uuid = gone[moved.index(history.row)]
    found = symptom(
        KIND,
        gpu,
        last_s,
        f"has been missing for {SO_FAR}: the host came back without the card {uuid}, and has numbered "
        "its other cards anew.",
        badness=history.moment.now_s - last_s,
        metric=None,
        value=history.moment.now_s - last_s,
        expected=history.interval_s,
        missing_card=uuid,
        host_gpus=sum(bool(uuid) for _, uuid in before),
    )
    return replace(found, severity="critical")


def _gpus_of_host(history: History) -> list[History]:
    rows = history.view.rows_of_host[history.gpu.host]
    return sorted(map(history.moment.history, rows), key=lambda other: other.gpu)


def _card_at(history: History, time_s: float) -> str:
    return next((card.uuid for card in reversed(history.cards) if card.since_s <= time_s), "")


def _reports_since(history: History, time_s: float) -> bool:
    return bool(len(history) and history.times_s[-1] > time_s + history.interval_s)


def _cards_since(history: History, time_s: float) -> set[str]:
    """The host's cards that have sent samples after that time."""
    return {gpu.cards[-1].uuid for gpu in _gpus_of_host(history) if gpu.cards and _reports_since(gpu, time_s)}


def ended_s(history: History, found: Symptom) -> float:
    """The time of its first sample after its last gap."""
    gaps = np.diff(history.times_s, prepend=found.onset_s) > _relapse_s(history)
    if "missing_card" in found.evidence or not gaps.any():
        return history.moment.now_s
    first = int(gaps.nonzero()[0][-1])
    return float(history.times_s[first] - (history.samples[first] - 1) * min(history.interval_s, 60))


def _relapse_s(history: History) -> float:
    return max(_RELAPSE_S, _MISSED_INTERVALS * history.interval_s)


def persists(history: History, found: Symptom) -> bool | None:
    if history.gpu.host in history.moment.fleet.stopped:
        return False
    if "missing_card" in found.evidence:  # Another card may have taken its place.
        reporting = _cards_since(history, history.moment.now_s - _relapse_s(history))
        return (
            found.evidence["missing_card"] not in reporting and len(reporting) < found.evidence["host_gpus"]
        )
    if history.cards and history.cards[-1].uuid in _cards_since(
        history, history.moment.now_s - _relapse_s(history)
    ):
        return False
    if not len(history):
        return True if _sampled_hours(history).any() else None
    quiet_s = history.moment.now_s - history.times_s[-1]
    return bool(history.times_s[-1] <= found.onset_s or quiet_s > _relapse_s(history))


def _alive(moment: Moment, host: str) -> bool:
    heard_s = moment.fleet.heartbeats_s.get(host)
    return heard_s is not None and moment.now_s - heard_s < _ALIVE_S


def _sends_empty_samples(history: History) -> bool:
    minutes = history.moment.minutes
    after = int(history.columns[-1]) + 1 if len(history) else minutes.start
    return bool(history.moment.fleet.minutes.samples[history.row, after : minutes.stop].any())


def _sampled_hours(history: History) -> Mask:
    return history.moment.fleet.hours.samples[history.row, history.moment.hours] > 0


def _established(history: History) -> bool:
    """Whether it has been there long enough to be expected, and its interval is known."""
    if history.samples.sum() >= _ESTABLISHED_SAMPLES:
        return True
    return len(history) >= _ESTABLISHED_POLLS and history.times_s[-1] - history.times_s[0] >= HOUR_S


DETECTOR = Detector(
    kind=KIND,
    screen=screen,
    examine=examine,
    persists=persists,
    title="Silent",
    own_measure="silence_s",
    expected_is="between samples",
    headline="went silent together",
    speaks_of_host=True,
    overdue=overdue,
    together_s=180,
    two_hosts_are_wide=True,
    explained_on_gpu_by=("hardware", "frozen"),
    review_s=60,
    ended_s=ended_s,
    recovery_factor=2 / 15,
    flaps=True,
)
