"""Pending samples are history that the rollups lack, and not the live samples that they always trail."""

import time

from warpwatch_collector.query.coverage import coverage
from warpwatch_collector.query.reader import BoundedReader
from warpwatch_collector.query.selection import Selection
from warpwatch_proto.v1 import agent_pb2


def test_live_samples_are_pending_only_while_there_is_nothing_else_to_show(rig):
    def seen(**selection):
        found = coverage(BoundedReader(rig.database, 2**28), rig.parts.fleet, Selection(**selection))
        return found.sampled, found.pending_hosts

    now = time.time() - rig.zero_s
    rig.run("live", [now - 2])
    assert seen() == (False, 1)
    rig.roll_up()
    rig.run("live", [now - 1])
    slow_clock = agent_pb2.Status(host="behind", time_ms=round(time.time() - 900) * 1000)
    rig.parts.fleet.record_heartbeat(slow_clock)
    rig.run("behind", [now - 900])
    assert seen() == (True, 0)
    rig.run("backlog", [now - 900], workload="late")
    assert (seen(), seen(host="live"), seen(workload="late")) == ((True, 1), (True, 0), (False, 1))
    rig.parts.samples.roll_up_minutes()
    assert seen() == (True, 1)
    rig.roll_up()
    assert seen() == (True, 0)
