"""The report of wasted GPU time."""

from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Query

from warpwatch_analysis.telemetry.detectors import hung
from warpwatch_collector.api.access import Operator, Viewer
from warpwatch_collector.api.parts import TheDatabase, TheFleet, TheSettings
from warpwatch_collector.api.readers import TheReaders
from warpwatch_collector.query.coverage import pending_hosts
from warpwatch_collector.query.hangs import store_imported
from warpwatch_collector.query.reader import Reader
from warpwatch_collector.query.waste import WasteQuery, waste
from warpwatch_collector.times import now
from warpwatch_proto.api.incidents import Hang, WasteReport

router = APIRouter(tags=["waste"])


@router.get("/waste")
async def report_waste(
    wanted: Annotated[WasteQuery, Query()],
    readers: TheReaders,
    fleet: TheFleet,
    settings: TheSettings,
    _: Viewer,
) -> WasteReport:
    """Idle and under-used GPU-hours, with their energy and cost."""

    def report(reader: Reader) -> WasteReport:
        time = now()
        # This is asked first, so that a rollup that ends meanwhile cannot make a partial figure look whole.
        pending = pending_hosts(reader, fleet, wanted.span(time))
        return replace(
            waste(reader, wanted, settings.detectors, settings.prices, time), pending_hosts=pending
        )

    return await readers.run(report)


@router.post("/waste/hangs")
def add_hang(hang: Hang, database: TheDatabase, settings: TheSettings, _: Operator) -> Hang:
    """Count this time as waste. The detectors do not see imported history, so `warpwatch import` sends it."""
    if hung.KIND not in settings.detectors.disabled:
        store_imported(database, hang)
    return hang
