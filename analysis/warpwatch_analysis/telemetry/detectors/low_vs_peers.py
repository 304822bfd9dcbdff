"""A GPU well below its peers: those of the same model and power mode that run the same workload.

It is compared with their median minute by minute, so that what they all do (checkpoints, the daily
cycle) cancels out, and it must lie well outside their own spread. Where workloads have no names, peers
are GPUs of one host that hold the same amount of memory, as the ranks of one job do.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from warpwatch_analysis.telemetry.anomalies.fleet import Floats, GpuId, Ints, Mask
from warpwatch_analysis.telemetry.anomalies.history import IDLE_PCT, WORKING_PCT, FleetView, History, Moment
from warpwatch_analysis.telemetry.anomalies.peers import alike, group_key
from warpwatch_analysis.telemetry.anomalies.series import (
    at_minutes,
    highest,
    mean,
    median,
    quantile,
    trailing_mean,
    trailing_stretch,
)
from warpwatch_analysis.telemetry.detectors import Kind, utilization_drop
from warpwatch_analysis.telemetry.detectors.detector import Symptom, symptom
from warpwatch_analysis.telemetry.detectors.frozen import may_be_frozen

KIND: Kind = "low_vs_peers"
_DENSE_SHARE = 0.3  # Dense samples need only this share of the wait.
_SIGMAS = 4  # The gap must be this many times the spread among the peers.
_NOISE_SIGMAS = 6  # The gap must be this many times what chance does to a peer's mean.
_WAIT_FACTORS = (1, 3, 8)  # The burstier the work, the longer it takes to be sure.
_SCREEN_GAP_PCT = 8  # The screen passes over a smaller gap, which is well under the default `drop_min_pct`.
_LEAST_PEERS = 2  # With one peer, nobody can say which of the two is wrong.
_SCREEN_SLACK = 0.75  # The screen takes the peers' mean, which may lie under their median.
_LEAST_UNNAMED_PEERS = 3  # Peers that are known only by their memory are less certain.
_EMPTY_MIB = 100  # A GPU that holds less memory runs no job.
_SCREEN_EVERY_MINUTES = 3  # The wait is long, so a look this often is enough.
_UNNAMED_WAIT_FACTOR = 3  # Without a workload's name, the GPUs may run different jobs, so the wait is longer.
_PRESENT_MINUTES = 5  # These last minutes show what a GPU does now.
_HANG_LEAD_MINUTES = 15  # The detector of hangs gets this long to name an idle GPU first.
_EARLY_SHARE = 0.6  # An early symptom needs this share of the wait.
_LOW_SHARE = 0.85  # This share of its values must be low, so that a few deep dips do not count.
_MEMORY_PEERS = 50  # This many peers are enough to tell the job's usual memory.
_MEMORY_MINUTES = 30  # The peers' memory is taken from these last minutes.
_KEPT_MEMORY_SHARE = 0.8  # A GPU that is still in the job holds nearly as much memory as its peers.
_BURST_S = 120  # Values that lie closer than this may belong to one burst.
_RECOVERY_MINUTES = 10  # A comparison over this time is not moved by one checkpoint.
_FAR_BELOW_SHARE = 0.6  # At this share of its peers' level, a GPU differs from them whatever they did.
_PEERS_DOWN_SHARE = 0.8  # Peers under this share of the GPU's old level have fallen too.
_CLOSE_SHARE = 0.75  # A gap under this share of `drop_min_pct` is no difference.
_MAD_TO_SIGMA = 1.48  # This turns a median absolute deviation into a standard deviation.
_TYPICAL_QUANTILE = 0.6  # A typical peer lies a little above the median, which slow ones pull down.
_PEERS_OFFERED = 3  # A capture needs one healthy peer. The others stand by.
_SPARSE_S = 90  # At longer intervals, some minutes have no sample.
_SWING_MINUTES = 60  # The peers' swings are measured over this time.
_SWING_QUANTILE = 0.6  # A little above the median, so that noise is not underrated.


@dataclass(frozen=True)
class Comparison:
    own_pct: float
    peers_pct: float
    spread_pct: float
    peers: int


def screen(view: FleetView) -> Mask:
    level = trailing_mean(view["util_pct"], math.ceil(view.thresholds.peer_minutes * _DENSE_SHARE))
    present = ~np.isnan(level) & (view.last_sampled >= 0)
    tags = at_minutes(view.fleet.minutes.tags, view.last_sampled)
    hosts = np.array([view.rows_of_host[gpu.host][0] for gpu in view.fleet.gpus])
    groups = np.where(view.workload_of_tags[tags] > 0, tags, len(view.fleet.tags) + hosts[:, None])
    in_use = np.cumsum(np.bincount(groups.ravel()) > 0) - 1
    cells = in_use[groups] * level.shape[1] + np.arange(level.shape[1])
    # GPUs of one host that sample at other minutes are left out, which only makes the screen looser.
    working = present & (level > IDLE_PCT)
    totals = np.bincount(cells.ravel(), np.where(working, level, 0).ravel())[cells]
    counts = np.bincount(cells.ravel(), working.ravel())[cells]
    others = (totals - working * level) / np.maximum(counts - working, 1)
    ceiling = np.minimum(others * (1 + view.thresholds.drop_ratio) / 2, others - _SCREEN_GAP_PCT)
    low = (counts - working >= _LEAST_PEERS) & (others >= WORKING_PCT * _SCREEN_SLACK) & (level <= ceiling)
    result: Mask = low & ~(view["mem_used_mib"] < _EMPTY_MIB) & view.first_of_every(_SCREEN_EVERY_MINUTES)
    return result


def examine(history: History, early: bool) -> Symptom | None:
    limits = history.thresholds
    wait_minutes = (
        limits.peer_minutes
        * (_DENSE_SHARE if history.dense else 1)
        * (1 if history.workload else _UNNAMED_WAIT_FACTOR)
    )
    if not median(history["util_pct"][-history.count(_PRESENT_MINUTES) :]) > IDLE_PCT:
        if not history.workload or _has_freed_its_memory(history):
            return None
        # A hang is named first, if there is memory to tell it by.
        hang_minutes = max(limits.idle_minutes + _HANG_LEAD_MINUTES, history.interval_s / 6)
        wait_minutes = hang_minutes if history["mem_used_mib"][-1] >= 0 else limits.peer_minutes
    least = history.count(wait_minutes * (_EARLY_SHARE if early else 1), least=4)
    for count in (least * factor for factor in _WAIT_FACTORS):
        if len(history) < count or not history.same_workload[-count:].all():
            return None
        versus = _compare(history, count)
        if versus is None or not _stands_below(versus, history):
            return None
        if versus.peers_pct - versus.own_pct >= _NOISE_SIGMAS * _noise_pct(history, count):
            return _if_consistent(history, count, versus)
    return None


def _if_consistent(history: History, count: int, versus: Comparison) -> Symptom | None:
    util, typical = history["util_pct"], _group(history)[0][history.columns - history.moment.minutes.start]
    (judged,) = ((typical >= versus.peers_pct / 2) & (util >= 0) & history.same_workload).nonzero()
    low = util[judged] <= typical[judged] * (1 + versus.own_pct / versus.peers_pct) / 2
    recent = low[judged >= len(util) - count]
    if (
        len(recent) < count / 2
        or mean(recent) < _LOW_SHARE
        or not recent[-2:].all()
        or may_be_frozen(history, count)
    ):
        return None
    # The values compared may begin with a few from before the fall, which belong in no figure.
    first = int(judged[-max(trailing_stretch(low), math.ceil(_LOW_SHARE * len(recent)))])
    since = _compare(history, min(len(util) - first, count))
    return _describe(history, history.start_s(first), since or versus)


def _has_freed_its_memory(history: History) -> bool:
    minutes = history.moment.minutes
    peers_mib = median(
        history.view["mem_used_mib"][alike(history)[:_MEMORY_PEERS], minutes][:, -_MEMORY_MINUTES:].ravel()
    )
    return bool(
        history["mem_used_mib"][-1] < highest(history.thresholds.idle_min_mib, _KEPT_MEMORY_SHARE * peers_mib)
    )


def _noise_pct(history: History, count: int) -> float:
    """How far chance moves a peer's mean over that many values. Bursts outlast a minute."""
    independent = count / 2 if history.interval_s < _BURST_S else count
    return _group(history)[1] / math.sqrt(independent)


def persists(history: History, found: Symptom) -> bool | None:
    if not history.fresh:
        return None
    versus = _compare(
        history, history.count(_RECOVERY_MINUTES)
    )  # whatever it runs now: each run may have a new name
    if versus is None or versus.peers_pct < WORKING_PCT / 2:
        return None if found.workload else False  # a named workload may well run again
    # A few samples that fell between two steps of the job are no relapse.
    own_pct = highest(versus.own_pct, median(history["util_pct"][-history.count(_RECOVERY_MINUTES) :]))
    return _is_lower(replace(versus, own_pct=own_pct), history)


def restate_drop(moment: Moment, kind: Kind, drop: Symptom) -> Symptom | None:
    """A drop that its named workload's other GPUs do not share says more when set against them."""
    if kind != utilization_drop.KIND or KIND in moment.thresholds.disabled:
        return None
    history, versus = _since_drop(moment, drop)
    if versus is None or not _is_lower(versus, history):
        return None
    compared = _describe(history, drop.onset_s, versus)
    return replace(compared, evidence={**compared.evidence, "before": drop.evidence["expected"]})


def is_like_its_peers(moment: Moment, drop: Symptom) -> bool:
    """Whether a GPU that fell is only where the rest of its workload is."""
    if drop.kind != utilization_drop.KIND:
        return False
    history, versus = _since_drop(moment, drop)
    if versus is None or versus.own_pct <= _FAR_BELOW_SHARE * versus.peers_pct:
        return False
    peers_are_down = versus.peers_pct < _PEERS_DOWN_SHARE * drop.evidence["expected"]
    close = versus.peers_pct - versus.own_pct < _CLOSE_SHARE * moment.thresholds.drop_min_pct
    return peers_are_down or close or not _is_lower(versus, history)


def _since_drop(moment: Moment, drop: Symptom) -> tuple[History, Comparison | None]:
    history = moment.history(moment.view.rows[drop.gpu])
    count = max(int((history.times_s >= drop.onset_s).sum()), 1)
    return history, _compare(history, count) if history.workload else None


def _is_lower(versus: Comparison, history: History) -> bool:
    return versus.own_pct < versus.peers_pct * (1 + history.thresholds.drop_ratio) / 2


def _describe(history: History, onset_s: float, versus: Comparison) -> Symptom:
    return symptom(
        KIND,
        history,
        onset_s,
        f"is at {versus.own_pct:.0f}% utilisation against its {versus.peers} peers' {versus.peers_pct:.0f}%.",
        badness=versus.peers_pct - versus.own_pct,
        metric="util_pct",
        value=versus.own_pct,
        expected=versus.peers_pct,
        peers=versus.peers,
    )


def _compare(history: History, count: int) -> Comparison | None:
    """Its last values against its peers' over the same time, if it has enough of them."""
    rows = alike(history)
    others = rows != history.row
    if others.sum() < (_LEAST_PEERS if history.workload else _LEAST_UNNAMED_PEERS):
        return None
    levels = _levels(history, rows, int(history.columns[-min(count, len(history))]))
    peers = levels[others & (levels >= 0)]
    if len(peers) < _LEAST_PEERS:
        return None
    peers_pct = median(peers)
    spread_pct = _MAD_TO_SIGMA * median(np.abs(peers - peers_pct))
    return Comparison(mean(history["util_pct"][-count:]), peers_pct, spread_pct, len(peers))


def _stands_below(versus: Comparison, history: History) -> bool:
    return (
        versus.peers_pct >= WORKING_PCT
        and utilization_drop.is_low(versus.own_pct, versus.peers_pct, history.thresholds)
        and versus.peers_pct - versus.own_pct >= _SIGMAS * versus.spread_pct
    )


def healthy_peers(history: History, affected: set[GpuId]) -> tuple[GpuId, ...]:
    """Up to three working peers that are typical of the healthy ones."""
    if not len(history):
        return ()
    rows, gpus = alike(history), history.moment.fleet.gpus
    levels = _levels(history, rows, int(history.columns[-min(history.count(_PRESENT_MINUTES), len(history))]))
    healthy = {gpus[row]: float(pct) for row, pct in zip(rows, levels, strict=True) if pct > IDLE_PCT}
    healthy = {gpu: pct for gpu, pct in healthy.items() if gpu not in affected}
    typical_pct = quantile(np.array(list(healthy.values())), _TYPICAL_QUANTILE)
    return tuple(sorted(healthy, key=lambda gpu: (abs(healthy[gpu] - typical_pct), gpu))[:_PEERS_OFFERED])


def _util(moment: Moment, rows: Ints, first: int) -> Floats:
    """Their utilisation from that minute on, while they ran what they run now."""
    cells = rows, slice(first, moment.minutes.stop)
    same = moment.fleet.minutes.tags[cells] == moment.tags[rows, None]
    return np.where(same, moment.view["util_pct"][cells], np.nan)


def _levels(history: History, rows: Ints, first: int) -> Floats:
    def compute() -> Floats:
        util = _util(history.moment, rows, first)
        counts = (util >= 0).sum(axis=1)
        return np.where(counts > 0, np.nansum(util, axis=1) / np.maximum(counts, 1), np.nan)

    return history.moment.shared(("levels", group_key(history), first), compute)


def _group(history: History) -> tuple[Floats, float]:
    """The group's median in each minute, and how much a typical member swings about it."""
    moment = history.moment

    def compute() -> tuple[Floats, float]:
        util = polled = _util(moment, alike(history), moment.minutes.start)
        if history.interval_s > _SPARSE_S:  # peers may be polled at other minutes
            polled = trailing_mean(util, round(history.interval_s / 60))
        middle = (polled >= 0).sum(axis=0) // 2
        typical = np.take_along_axis(np.sort(polled, axis=0), middle[None], axis=0).ravel()
        apart = (util - typical)[
            :, -history.count(_SWING_MINUTES, least=12) * max(round(history.interval_s / 60), 1) :
        ]
        swings = np.nanstd(apart[~np.isnan(apart).all(axis=1)], axis=1)
        return typical, quantile(swings, _SWING_QUANTILE)

    return moment.shared(("group", group_key(history), round(history.interval_s / 60)), compute)


# It is another way of being slow, so it is grouped and explained as a drop is.
DETECTOR = replace(
    utilization_drop.DETECTOR,
    kind=KIND,
    screen=screen,
    examine=examine,
    persists=persists,
    title="Below its peers",
    expected_is="on its peers",
    headline="are well below their peers",
    fleet_screen_minutes=lambda limits: limits.peer_minutes,
    follows_recovery=False,
    restate=lambda history, _: examine(history, False),
)
