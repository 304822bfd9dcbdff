"""Hosts, with their latest samples."""

import msgspec
from fastapi import APIRouter

from warpwatch_collector.api.access import Admin, Viewer, audited
from warpwatch_collector.api.parts import TheEnrolments, TheFleet
from warpwatch_collector.auth.enrolments import Enrolments
from warpwatch_collector.fleet import Fleet, HostStatus
from warpwatch_collector.times import at
from warpwatch_proto.api.fleet import Gpu, Host, Process
from warpwatch_proto.catalog import GPU, HOST, PROCESS, RAIL
from warpwatch_proto.samples import Sample
from warpwatch_runtime.errors import NotFoundError

router = APIRouter(prefix="/hosts", tags=["hosts"])


@router.get("")
def list_hosts(fleet: TheFleet, enrolments: TheEnrolments, _: Viewer, retired: bool = False) -> list[Host]:
    """With `retired`, also the hosts that have been gone for `retire_days`."""
    return [_host(fleet, enrolments, status) for status in fleet.statuses(retired)]


@router.post("/{name:path}/revoke", dependencies=[audited("host_revoke")])
def revoke_host(name: str, fleet: TheFleet, enrolments: TheEnrolments, _: Admin) -> Host:
    """Revoke the host's certificate, and free its name for a join token that is made from now on.

    The host's history stays.
    """
    status = (
        HostStatus(name=name) if enrolments.get(name) and not fleet.status(name) else _status(fleet, name)
    )
    enrolments.revoke(name)
    return _host(fleet, enrolments, status)


@router.get("/{name:path}")
def get_host(name: str, fleet: TheFleet, enrolments: TheEnrolments, _: Viewer) -> Host:
    return _host(fleet, enrolments, _status(fleet, name))


def _status(fleet: Fleet, name: str) -> HostStatus:
    if (status := fleet.status(name)) is None:
        raise NotFoundError(f"There is no host named {name!r}. `warpwatch hosts` lists them.")
    return status


def _host(fleet: Fleet, enrolments: Enrolments, status: HostStatus) -> Host:
    name = status.name
    gpus = [msgspec.convert(_fields(sample), Gpu) for sample in fleet.latest(name, GPU)]
    return Host(
        **dict(status),
        online=fleet.online(name),
        revoked=enrolments.revoked(name),
        metrics=next(
            (dict(sample.values) for sample in fleet.latest(name, HOST)), dict.fromkeys(HOST.by_name)
        ),
        rails_w={sample.subject.name: sample.values["power_w"] for sample in fleet.latest(name, RAIL)},
        gpus=[gpu for gpu in gpus if not gpu.mig],
        mig_instances=[gpu for gpu in gpus if gpu.mig],
        processes=[msgspec.convert(_fields(sample), Process) for sample in fleet.latest(name, PROCESS)],
    )


def _fields(sample: Sample) -> dict[str, object]:
    tags = {
        tag: None if (value := getattr(sample.subject, tag)) == "" else value for tag in sample.scope.tags
    }
    return {
        **tags,
        "time": at(sample.time_ms / 1000),
        "metrics": sample.values,
    }
