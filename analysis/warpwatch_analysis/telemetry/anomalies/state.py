"""What passes remember, and its stored form."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from warpwatch_analysis.telemetry.anomalies.anomaly import Anomaly
from warpwatch_analysis.telemetry.anomalies.fleet import GpuId
from warpwatch_analysis.telemetry.anomalies.history import DAY_S, HOUR_S
from warpwatch_analysis.telemetry.detectors import Kind
from warpwatch_analysis.telemetry.detectors.detector import Symptom
from warpwatch_analysis.telemetry.detectors.registry import DETECTORS, family
from warpwatch_runtime.errors import WarpwatchError

VERSION = 2  # It only adds fields to version 1, which loads with their defaults.
_RECOVERY_LEAD_S = 600  # A recovery is noticed up to this long before the fall that it causes is dated.
# A repeat is no worse than an episode while it keeps this share of that episode's level.
_SIMILAR_DEPTH = 0.75
_SIMILAR_LENGTH = 1.25  # A repeat may last this many times as long as the episode.
_EPISODE_DAYS = 3  # An episode is remembered for this long, which spans a weekend.
_HABIT_EPISODES = 2  # By now people have been told twice.
_OUTLAST_FACTOR = 2  # A host with that habit is raised again for an episode this many times its longest.


@dataclass
class TrackedSymptom:
    """A symptom that is being followed."""

    symptom: Symptom
    last_bad_s: float
    well_since_s: float | None = None
    relapses: int = 0
    effect: bool = False  # it follows from the anomaly, and is not to blame for it


@dataclass
class OpenAnomaly:
    anomaly: Anomaly
    cases: list[TrackedSymptom]
    latest_onset_s: float
    ended_s: float = 0  # when the last of its finished cases ended

    def causes(self) -> list[Symptom]:
        return [case.symptom for case in self.cases if not case.effect]


class Episode(NamedTuple):
    """A symptom that has passed."""

    length_s: float
    value: float
    ended_s: float


class Record(NamedTuple):
    """How often a GPU has had a symptom lately."""

    episodes: int = 0
    longest_s: float = 0  # of the short ones
    last_s: float = 0


@dataclass
class State:
    open: dict[str, OpenAnomaly] = field(default_factory=dict)
    # Until when a symptom waits for others that seem to be following, by family and GPU.
    waiting: dict[tuple[Kind, GpuId], float] = field(default_factory=dict)
    episodes: dict[tuple[Kind, GpuId], Episode] = field(default_factory=dict)
    reviewed_s: float = 0
    records: dict[tuple[Kind, GpuId], Record] = field(default_factory=dict)

    def track(self, found: Symptom, now_s: float, effect: bool = False) -> TrackedSymptom:
        """A symptom that comes back after it was resolved counts as a relapse."""
        return TrackedSymptom(found, now_s, relapses=self._record(found).episodes, effect=effect)

    def close(self, case: TrackedSymptom, ended_s: float) -> None:
        found, length_s = case.symptom, ended_s - case.symptom.onset_s
        short_s = length_s if length_s <= DETECTORS[found.kind].longest_episode_s else 0
        longest_s = max(self._record(found).longest_s, short_s)
        self.records[family(found.kind), found.gpu] = Record(case.relapses + 1, longest_s, ended_s)

    def _record(self, found: Symptom) -> Record:
        return self.records.get((family(found.kind), found.gpu), Record())

    def is_habit(self, found: Symptom, now_s: float) -> bool:
        """Whether it is one more short episode of a flaky host. If so, the habit is remembered for longer."""
        record, detector = self._record(found), DETECTORS[found.kind]
        if not detector.flaps or found.severity or record.episodes < _HABIT_EPISODES:
            return False
        if now_s - found.onset_s >= min(_OUTLAST_FACTOR * record.longest_s, detector.longest_episode_s):
            return False
        self.records[family(found.kind), found.gpu] = record._replace(last_s=found.onset_s)
        return True

    def remember(self, found: Symptom, ended_s: float) -> None:
        length_s, key = ended_s - found.onset_s, (family(found.kind), found.gpu)
        if DETECTORS[found.kind].inflates_utilization:
            self.episodes[key] = Episode(length_s, 0, ended_s)
        elif DETECTORS[found.kind].recurs and length_s <= DETECTORS[found.kind].longest_episode_s:
            earlier = self.episodes.get(key, Episode(0, 100, 0))
            value = min(found.evidence["value"], earlier.value)
            self.episodes[key] = Episode(max(length_s, earlier.length_s), value, ended_s)

    def is_expected(self, found: Symptom, now_s: float) -> bool:
        """Whether it is only a recovery, or so far no worse than an earlier episode (a validation phase)."""
        if DETECTORS[found.kind].follows_recovery:
            for kind in (one.kind for one in DETECTORS.values() if one.inflates_utilization):
                past = self.episodes.get((kind, found.gpu))
                if past and -_RECOVERY_LEAD_S <= past.ended_s - found.onset_s <= HOUR_S:
                    return True
        key = family(found.kind), found.gpu
        if not DETECTORS[found.kind].recurs or key not in self.episodes:
            return False
        past = self.episodes[key]
        return (
            found.evidence["value"] >= _SIMILAR_DEPTH * past.value - 1
            and now_s - found.onset_s < _SIMILAR_LENGTH * past.length_s
        )

    def expire(self, now_s: float) -> None:
        self.waiting = {key: until_s for key, until_s in self.waiting.items() if now_s < until_s + HOUR_S}
        self.episodes = {
            key: past for key, past in self.episodes.items() if now_s < past.ended_s + _EPISODE_DAYS * DAY_S
        }
        self.records = {
            key: past for key, past in self.records.items() if now_s < past.last_s + _EPISODE_DAYS * DAY_S
        }

    def cases(self) -> Iterator[tuple[OpenAnomaly, TrackedSymptom]]:
        return ((entry, case) for entry in self.open.values() for case in entry.cases)


def dump(state: State) -> dict[str, Any]:
    return {
        "version": VERSION,
        "open": [
            vars(entry)
            | {
                "anomaly": dict(vars(entry.anomaly)),
                "cases": [vars(case) | {"symptom": dict(vars(case.symptom))} for case in entry.cases],
            }
            for entry in state.open.values()
        ],
        "waiting": [[kind, gpu, until_s] for (kind, gpu), until_s in state.waiting.items()],
        "episodes": [[kind, gpu, episode] for (kind, gpu), episode in state.episodes.items()],
        "reviewed_s": state.reviewed_s,
        "records": [[kind, gpu, record] for (kind, gpu), record in state.records.items()],
    }


def load(stored: Mapping[str, Any] | None) -> State:
    if not stored:
        return State()
    if stored["version"] > VERSION:
        raise WarpwatchError(
            f"The detectors' state has version {stored['version']}, and this warpwatch reads version "
            f"{VERSION}. Run the newer release that wrote it."
        )
    entries = [_load_open(entry) for entry in stored["open"]]
    waiting = {(kind, GpuId(*gpu)): until_s for kind, gpu, until_s in stored["waiting"]}
    episodes = {(kind, GpuId(*gpu)): Episode(*episode) for kind, gpu, episode in stored["episodes"]}
    records = {(kind, GpuId(*gpu)): Record(*record) for kind, gpu, record in stored.get("records", ())}
    by_key = {entry.anomaly.key: entry for entry in entries}
    return State(by_key, waiting, episodes, stored["reviewed_s"], records)


def _load_open(stored: dict[str, Any]) -> OpenAnomaly:
    anomaly = {"severity": DETECTORS[stored["anomaly"]["kind"]].severity} | stored["anomaly"]
    for name in ("members", "peers", "held_back"):
        anomaly[name] = tuple(GpuId(*gpu) for gpu in anomaly.get(name, ()))
    for name in ("workloads", "slurm_jobs"):
        anomaly[name] = tuple(anomaly.get(name, ()))
    cases = [
        TrackedSymptom(
            **case | {"symptom": Symptom(**case["symptom"] | {"gpu": GpuId(*case["symptom"]["gpu"])})}
        )
        for case in stored["cases"]
    ]
    return OpenAnomaly(Anomaly(**anomaly), cases, stored["latest_onset_s"], stored["ended_s"])
