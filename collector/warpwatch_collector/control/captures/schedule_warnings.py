"""What keeps a schedule from capturing now. These are not errors: its workload may be yet to start."""

from collections.abc import Iterator, Sequence

from warpwatch_collector.control.captures.offers import Offers
from warpwatch_collector.control.captures.schedule_requests import period_s
from warpwatch_collector.control.captures.targeting import Targeting
from warpwatch_collector.fleet import Fleet
from warpwatch_proto.api.captures import Offer, Schedule
from warpwatch_runtime.config import did_you_mean


class ScheduleWarnings:
    def __init__(self, fleet: Fleet, offers: Offers, targeting: Targeting) -> None:
        self._fleet, self._offers, self._targeting = fleet, offers, targeting

    def of(self, schedule: Schedule) -> list[str]:
        """The reason why a run would capture nothing comes first, if there is one."""
        return [*self._of_hosts(schedule), *_long_jitter(schedule)]

    def _of_hosts(self, schedule: Schedule) -> list[str]:
        hosts = self._targeting.labelled(schedule)
        if schedule.selector and not hosts:
            return self._unknown_labels(schedule)
        offers = [offer for host in hosts if (offer := self._offers.get(host))]
        matching = [offer for offer in offers if self._targeting.targets(offer.host, schedule)]
        obstacle = self._obstacle(schedule, matching) if matching else _nothing_offered(schedule, offers)
        return [*filter(None, [obstacle]), *_refusals(schedule, matching or offers)]

    def _unknown_labels(self, schedule: Schedule) -> list[str]:
        known = {f"{key}={value}" for host in self._fleet.statuses() for key, value in host.labels.items()}
        wanted = [f"{key}={value}" for key, value in schedule.selector.items()]
        return [
            f"No host has the label {label!r}. {did_you_mean(label, known)}".rstrip()
            for label in wanted
            if label not in known
        ] or [f"No host with an agent has all of the labels {', '.join(wanted)}."]

    def _obstacle(self, schedule: Schedule, offers: Sequence[Offer]) -> str | None:
        """None if any of the hosts would be asked."""
        reasons = []
        for offer in sorted(offers, key=lambda offer: not offer.connected):
            targets = self._targeting.targets(offer.host, schedule)
            if not offer.connected:
                reasons.append(f"{offer.host} is offline.")
            elif not offer.automatic:
                reasons.append(f"The policy of {offer.host} allows only captures that a person asks for.")
            elif all(target.obstacle for target in targets):
                reasons.append(f"On {offer.host}: {targets[0].obstacle}")
            else:
                return None
        return f"No host can be captured now. {reasons[0]}"


def _long_jitter(schedule: Schedule) -> Iterator[str]:
    if schedule.jitter_s and schedule.jitter_s > (between_s := period_s(schedule, schedule.next_run)):
        yield (
            f"The jitter ({schedule.jitter_s:,g} s) is longer than the time between runs ({between_s:,g} s), "
            "and a workload misses every run while its capture waits. Shorten the jitter."
        )


def _nothing_offered(schedule: Schedule, offers: Sequence[Offer]) -> str:
    nobody = "None of its hosts" if schedule.host or schedule.selector else "No host"
    if not (name := schedule.job or schedule.workload):
        what, hint = "a workload", ""
    else:
        targets = (target for offer in offers for target in offer.targets)
        offered = {each.job or each.workload for each in targets if bool(each.job) == bool(schedule.job)}
        what = f"the {'job' if schedule.job else 'workload'} {name!r}"
        hint = "" if name in offered else did_you_mean(name, offered)
    how = f" for {schedule.tool}" if schedule.tool and not hint else ""
    return f"{nobody} offers {what}{how} now. {hint}".rstrip()


def _refusals(schedule: Schedule, offers: Sequence[Offer]) -> Iterator[str]:
    tools = (tool for offer in offers for tool in offer.tools if schedule.tool in (None, tool.name))
    presets = {preset for tool in tools for preset in tool.presets}
    if offers and schedule.preset and schedule.preset not in presets:
        hint = did_you_mean(schedule.preset, presets)
        yield f"No host offers the preset {schedule.preset!r} now. {hint}".rstrip()
    seconds = schedule.seconds or 0
    limits = sorted((each.max_seconds, each.host) for each in offers if each.max_seconds)
    if too_short := [(limit_s, host) for limit_s, host in limits if limit_s < seconds]:
        limit_s, host = too_short[0]
        others = f" So will {len(too_short) - 1:,} more of its hosts." if too_short[1:] else ""
        yield (
            f"{host} allows up to {limit_s:g} s, and will refuse {seconds:g} s.{others} "
            "Ask for less, or raise max_seconds in the policy."
        )
