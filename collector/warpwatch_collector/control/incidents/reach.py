"""Whom an incident concerns: its GPUs' workloads, namespaces and models, and the labels of its hosts."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import timedelta

from warpwatch_analysis.telemetry.waste import named_by
from warpwatch_collector.control.incidents.models import IncidentFilter, StoredIncident
from warpwatch_collector.fleet import Fleet
from warpwatch_collector.store.database import Database, literal
from warpwatch_collector.store.sample_tables import MINUTE, table_name
from warpwatch_proto.catalog import GPU, PROCESS, Scope
from warpwatch_proto.samples import Subject
from warpwatch_proto.slurm import job_in

_BEFORE = timedelta(minutes=5)  # A fault may have killed the processes that it concerns.
_MOST_GPUS = 2000  # the worst


def concerns(incident: StoredIncident, wanted: IncidentFilter, fleet: Fleet) -> bool:
    """Whether it has the wanted workload, model and labels. The GPUs that it holds back count too."""
    if not (wanted.workload or wanted.model or wanted.label):
        return True
    gpus = _gpus_by_host(incident)
    if wanted.label:
        gpus = {host: some for host, some in gpus.items() if _labels(fleet, host).issuperset(wanted.label)}
        if not gpus:
            return False
    if wanted.model:
        # The fleet forgets the GPUs of a host that has retired.
        models = {each.model for each in _subjects(fleet, gpus, GPU)} or set(incident.models)
        if wanted.model not in models:
            return False
    if not wanted.workload or wanted.workload in (incident.workload, *incident.workloads):
        return True
    if job_in(wanted.workload) in incident.slurm_jobs:
        return True
    # A workload may have come to a faulty GPU since the incident opened.
    present = _subjects(fleet, gpus, GPU, PROCESS) if incident.state == "open" else ()
    return any(each.workload == wanted.workload for each in present)


def models_of(incident: StoredIncident, fleet: Fleet) -> set[str]:
    return {each.model for each in _subjects(fleet, _gpus_by_host(incident), GPU)} - {""}


def labels_of(incident: StoredIncident, fleet: Fleet) -> dict[str, list[str]]:
    values = defaultdict(set)
    for status in filter(None, map(fleet.status, {member.host for member in incident.members})):
        for name, value in status.labels.items():
            values[name].add(value)
    return {name: sorted(some) for name, some in sorted(values.items())}


def users_of(incident: StoredIncident, database: Database) -> tuple[set[str], set[str]]:
    """The workloads and the namespaces. A GPU's own samples name only one workload."""
    gpus = [(member.host, member.gpu) for member in incident.members[:_MOST_GPUS]]
    rows = database.select(f"""
        SELECT DISTINCT workload, namespace FROM {table_name(PROCESS, MINUTE)}
        WHERE (host, gpu) IN {literal(gpus)}
            AND time BETWEEN {literal(incident.start - _BEFORE)} AND {literal(incident.detected)}""")
    workloads, namespaces = set(rows["workload"].to_pylist()), set(rows["namespace"].to_pylist())
    # An import or a replay has no processes, and names a pod's workload `namespace/pod`.
    for name in {incident.workload, *incident.workloads} - workloads:
        namespaces.add(named_by(name, "namespace") or "")
    return workloads - {""}, namespaces - {""}


def _labels(fleet: Fleet, host: str) -> set[str]:
    status = fleet.status(host)
    return {f"{name}={value}" for name, value in status.labels.items()} if status else set()


def _gpus_by_host(incident: StoredIncident) -> dict[str, set[int]]:
    gpus = defaultdict(set)
    for each in (*incident.members, *incident.held_back):
        gpus[each.host].add(each.gpu)
    return gpus


def _subjects(fleet: Fleet, gpus: Mapping[str, set[int]], *scopes: Scope) -> Iterator[Subject]:
    """What was last sampled on these GPUs."""
    for host, indexes in gpus.items():
        for scope in scopes:
            yield from (each.subject for each in fleet.latest(host, scope) if each.subject.gpu in indexes)


def is_from_file(incident: StoredIncident, fleet: Fleet) -> bool:
    """Whether all of its hosts are imported or replayed, so that no agent watches their programs."""
    statuses = (fleet.status(member.host) for member in incident.members)
    return all(status and (status.replaying or not status.last_seen) for status in statuses)
