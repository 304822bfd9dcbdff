"""The collector's schedules."""

import json
from datetime import datetime, timedelta

import pytest

from tests.support.waiting import until
from warpwatch_collector.control.captures.schedule_requests import ScheduleRequest, next_run
from warpwatch_collector.times import now
from warpwatch_proto.v1 import capture_pb2 as pb
from warpwatch_runtime.errors import InputError, NotFoundError, WarpwatchError

HOUR = timedelta(hours=1)


def at(text):
    return datetime.fromisoformat(f"{text}+00:00")


@pytest.mark.parametrize(
    ("when", "after", "expected"),
    [
        ({"every_s": 3600}, "2026-03-01 00:00", "2026-03-01 01:00"),
        ({"every_s": 3600}, "2026-03-05 07:20", "2026-03-05 08:00"),  # missed runs are not made up for
        ({"cron": "0 3 * * *"}, "2026-03-01 03:00", "2026-03-02 03:00"),
        ({"cron": "0 3 * * 0"}, "2026-03-02 00:00", "2026-03-08 03:00"),  # 0 is Sunday
        ({"cron": "0 3 * * *", "timezone": "Europe/Berlin"}, "2026-03-28 02:00", "2026-03-29 01:00"),
        ({"cron": "30 2 * * *", "timezone": "Europe/Berlin"}, "2026-10-25 01:10", "2026-10-26 01:30"),
    ],
)
def test_the_next_run(when, after, expected):
    assert next_run(ScheduleRequest(name="s", **when), at("2026-03-01 00:00"), at(after)) == at(expected)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "either an interval or a cron"),
        ({"every_s": 60, "cron": "* * * * *"}, "either an interval or a cron"),
        ({"every_s": 0.01}, "every_s"),
        ({"cron": "daily"}, "five fields"),
        ({"cron": ""}, "five fields"),
        ({"cron": "0 25 * * *"}, "hour"),
        ({"cron": "0 0 30 2 *"}, "is wrong"),
        ({"cron": "0 3 * * *", "timezone": "../Mars"}, "not a time zone"),
    ],
)
def test_a_wrong_schedule_is_refused(fleet, fields, words):
    with pytest.raises(InputError, match=words):
        fleet.client.add_schedule("wrong", **fields)


def test_a_run_captures_each_offered_workload_once_and_a_host_one_at_a_time(fleet):
    host = fleet.host(workloads=("a", "b"), labels={"site": "x"})
    fleet.host(labels={"site": "x"}, automatic=False)
    fleet.host(labels={"site": "x"}, targets=[pb.CaptureTarget(workload="a", obstacle="No tool.")])
    fleet.host(labels={"site": "y"})
    fleet.client.add_schedule("base", every_s=3600, jitter_s=0, selector={"site": "x"}, seconds=2)
    first = host.told("request")
    assert first.automatic and first.seconds == 2 and first.requested_by.startswith("schedule base of ada")
    fleet.captures.schedules.run_due(now() + HOUR)  # both are still behind from the last run
    assert {(c.host, c.workload) for c in fleet.client.captures(schedule="base")} == {
        (host.name, w) for w in "ab"
    }
    assert (fleet.client.schedules()[0].last_captures, host.orders.qsize()) == (0, 0)
    host.report(first, "refused")
    assert {first.workload, host.told("request").workload} == {"a", "b"}


def test_a_run_is_spread_out_and_is_not_repeated_after_a_crash(fleet):
    host = fleet.host(workloads=[f"w{i}" for i in range(20)])
    schedule = fleet.client.add_schedule("nightly", cron="0 3 * * *", host=host.name)
    schedules = fleet.captures.schedules
    (before,) = schedules.all()
    schedules.run_due(schedule.next_run)
    entries = [entry for entry in fleet.captures._store.unsettled() if entry.schedule == "nightly"]
    delays_s = {(entry.not_before - schedule.next_run).total_seconds() for entry in entries}
    assert len(delays_s) == 20 and min(delays_s) >= 0 and 60 < max(delays_s) <= 900

    assert fleet.client.pause_schedule("nightly").paused
    schedules.run_due(schedule.next_run + 48 * HOUR)
    schedules._records.put("nightly", before)  # as if it had died before noting the run
    fleet.restart()
    fleet.captures.offers.count_stream(host.name, +1)
    fleet.captures.schedules.run_due(schedule.next_run)
    fleet.captures.offers.count_stream(host.name, -1)
    assert [capture.state for capture in fleet.client.captures(schedule="nightly")] == ["cancelled"] * 20
    assert fleet.client.schedules()[0].next_run == schedule.next_run + 24 * HOUR


def test_a_refused_capture_is_asked_for_once_more_when_its_host_invites_that(fleet):
    host, stranger = fleet.host(), fleet.host(workloads=())
    fleet.client.add_schedule("again", every_s=3600, jitter_s=0, host=host.name, seconds=2)

    def invite(request, by=host):
        by.report(request, "refused", cause="may_deadlock", worth_repeating=True)
        return len(fleet.client.captures(schedule="again"))

    first = host.told("request")
    host.report(first, "refused", cause="may_deadlock")
    assert [invite(first, by=stranger), invite(first), invite(first)] == [1, 2, 2]
    second = host.told("request")
    assert (second.workload, second.seconds, second.automatic) == ("detector", 2, True)
    assert fleet.client.audit(capture=second.id)[0].who.startswith("schedule again")

    fleet.client.pause_schedule("again")
    assert invite(second) == 2
    fleet.client.resume_schedule("again")
    fleet.captures.schedules.run_due(now() + HOUR)
    assert invite(second) == 3  # the later run's own, and no repeat


def test_the_commands(fleet, command):
    fleet.host(workloads=(), schedules=[pb.HostCaptureSchedule(name="own", every_s=21_600, seconds=1)])
    assert "every 90m" in command("schedules", "add", "s", "--every", "90m", "-l", "site=z,rack=1").stdout
    assert "already" in str(command("schedules", "add", "s", "--every", "1h").exception)
    until(lambda: fleet.client.schedules()[0].last_run)
    assert "paused" in command("schedules", "pause", "s").stdout
    assert "paused" not in command("schedules", "resume", "s").stdout
    (listed,) = json.loads(command("schedules", "--json", role="viewer").stdout)
    assert listed["selector"] == {"site": "z", "rack": "1"}
    assert "every 6h" in command("schedules", "--on-hosts").stdout
    assert command("schedules", "remove", "s").exit_code == 0
    assert isinstance(command("schedules", "remove", "s").exception, NotFoundError)
    actions = [entry.action for entry in fleet.client.audit(who="grace")]
    assert actions == [f"schedule_{verb}" for verb in ("remove", "resume", "pause", "add")]


def test_a_run_can_be_asked_to_start_on_the_dot(fleet, command):
    assert command("schedules", "add", "sharp", "--cron", "0 3 * * *", "--jitter", "0").exit_code == 0
    assert fleet.client.schedules()[0].jitter_s == 0
    assert "not a duration" in command("schedules", "add", "never", "--every", "0").output
    assert "sharp" in command("audit", "--since", "1h", "--csv").stdout
    assert "sharp" not in command("audit", "--until", "2020-01-01", "--csv").stdout


def test_a_schedule_that_looks_mistyped_is_added_with_a_warning(fleet, command):
    fleet.host()
    until(fleet.client.capture_offers)
    slips = command("schedules", "add", "slips", "--every", 5, "--workload", "detectr", "--preset", "lite")
    right = command("schedules", "add", "right", "--every", "5h", "--workload", "detector")
    for name in ("slips", "right"):
        fleet.client.remove_schedule(name)
    assert all(words in slips.stderr for words in ("write 5m", "Did you mean 'detector'?", "preset 'lite'"))
    assert (slips.exit_code, right.exit_code, right.stderr) == (0, 0, "")


def test_an_edit_changes_what_is_given_and_keeps_the_rest(fleet, command):
    host = fleet.host(workloads=())
    flags = ("--seconds", 2, "--max-hosts", 3, "--tool", "probe", "--jitter", 0, "-l", "site=z")
    command("schedules", "add", "e", "--cron", "0 3 * * *", "--timezone", "Asia/Tokyo", *flags)
    before = fleet.client.pause_schedule("e")

    def edited(*flags):
        result = command("schedules", "edit", "e", *flags)
        assert result.exit_code == 0, result.exception
        (after,) = fleet.client.schedules()
        passing = ("edited", "edited_by", "warnings")
        return {k: v for k, v in vars(after).items() if v != getattr(before, k) and k not in passing}

    assert edited("--workload", " detector ") == {"workload": "detector"}
    assert edited("--job", "bench", "--host", host.name) == {
        "job": "bench",
        "host": host.name,
        "selector": {},
    }
    assert edited("--job", "", "-l", "site=z", "--unset", "seconds") == {"seconds": None}
    changed = edited("--every", "2h", "--seconds", 2)
    assert now() + HOUR < changed.pop("next_run") <= now() + 2 * HOUR
    assert changed == {"every_s": 7200, "cron": None}
    assert edited("--cron", "0 3 * * *") == {}
    entry = fleet.client.audit(action="schedule_edit")[1]
    assert entry.who.startswith("grace")
    assert json.loads(entry.detail) == {"name": "e", "every_s": 7200, "seconds": 2}


def test_a_wrong_edit_changes_nothing(fleet, command):
    fleet.client.add_schedule("kept", cron="0 3 * * *", workload="detector")
    before = fleet.captures.schedules.all()
    for words, fields in {
        "five fields": {"cron": "daily"},
        "either an interval or a cron": {"unset": ["cron"]},
        "Give either": {"every_s": 60, "cron": "* * * * *"},
        "not a time zone": {"every_s": 60, "timezone": "Mars"},
        "not both": {"workload": "a", "job": "b"},
        "a host or give labels": {"host": "a", "selector": {"site": "x"}},
        "no host named": {"host": "nobody"},
        "at most 3,600": {"seconds": 4000},
        "both set and unset": {"seconds": 1, "unset": ["seconds"]},
        "takes no 'name'": {"unset": ["name"]},
    }.items():
        with pytest.raises(WarpwatchError, match=words):
            fleet.client.edit_schedule("kept", **fields)
    assert "Did you mean 'kept'" in str(command("schedules", "edit", "kep", "--seconds", 1).exception)
    assert "Say what to change" in command("schedules", "edit", "kept").output
    assert "operator role" in str(
        command("schedules", "edit", "kept", "--seconds", 1, role="viewer").exception
    )
    assert fleet.captures.schedules.all() == before


def test_a_run_that_waits_says_when_it_starts_and_follows_an_edit(fleet, command):
    host = fleet.host(workloads=("a", "b"))
    due = fleet.client.add_schedule("late", cron="0 3 1 1 *", host=host.name, seconds=2).next_run
    fleet.captures.schedules.run_due(due)
    (schedule,), captures = fleet.client.schedules(), fleet.client.captures(schedule="late")
    assert schedule.last_states == {"queued": 2}
    assert schedule.next_start == min(capture.not_before for capture in captures)
    assert all(f"starts at {each.not_before:%Y-%m-%d %H:%M:%S}" in each.message for each in captures)
    assert f"2 queued. The next capture starts at {schedule.next_start:%T}" in command("schedules").stdout
    assert fleet.client.edit_schedule("late", workload="a", seconds=1).last_states == {
        "cancelled": 1,
        "queued": 1,
    }
    assert [(c.workload, c.seconds) for c in fleet.client.captures(schedule="late", state="queued")] == [
        ("a", 1)
    ]
    assert "changed the capture's schedule" in fleet.client.schedules()[0].last_message


def test_a_jitter_longer_than_the_period_is_warned_of_and_an_edit_ends_the_wait(fleet):
    host = fleet.host()
    (warning,) = fleet.client.add_schedule("slow", every_s=60, jitter_s=604_800, host=host.name).warnings
    assert "(604,800 s) is longer than the time between runs (60 s)" in warning
    (waiting,) = until(lambda: fleet.client.captures(schedule="slow"))
    fleet.client.edit_schedule("slow", seconds=1)
    assert fleet.client.capture(waiting.id).not_before == waiting.not_before
    fleet.client.edit_schedule("slow", every_s=120)
    assert fleet.client.capture(waiting.id).not_before != waiting.not_before
    assert fleet.client.edit_schedule("slow", jitter_s=0).warnings == []
    assert host.told("request").id == waiting.id


def test_a_runs_outcome_outlasts_its_captures(fleet):
    host = fleet.host(workloads=("a", "b"))
    fleet.client.add_schedule("mixed", every_s=3600, jitter_s=0, host=host.name)
    taken = host.deliver(host.told("request"))
    host.report(host.told("request"), "refused", message="Not now.")
    fleet.captures.schedules.run_due(now())
    fleet.client.delete_capture(taken.id)
    (schedule,) = fleet.client.schedules()
    assert schedule.last_states == {"done": 1, "refused": 1}
    assert schedule.last_message == f"On {host.name}: Not now."

    host.hang_up()
    fleet.captures.schedules.run_due(now() + HOUR)
    (schedule,) = fleet.client.schedules()
    assert schedule.last_states == {} and schedule.last_message.endswith(f"{host.name} is offline.")


def test_what_would_keep_a_schedule_from_capturing_is_warned_of(fleet):
    fleet.host("strict", labels={"room": "north", "row": "1"}, max_seconds=5)
    fleet.host("manual", labels={"room": "south"}, automatic=False)
    fleet.host("stuck", targets=[pb.CaptureTarget(workload="other", obstacle="No tool fits.")])
    for words, fields in {
        "Did you mean 'room=north'?": {"selector": {"room": "nort"}},
        "all of the labels room=south, row=1": {"selector": {"room": "south", "row": "1"}},
        "strict allows up to 5 s, and will refuse 6 s": {"selector": {"row": "1"}, "seconds": 6},
        "None of its hosts offers the workload 'other'": {"host": "strict", "workload": "other"},
        "offers the workload 'detector' for ncu": {"workload": "detector", "tool": "ncu"},
        "offers the job 'detector'": {"job": "detector"},
        "only captures that a person asks for": {"host": "manual"},
        "between runs (86,400 s)": {"jitter_s": 90_000},
        "On stuck: No tool fits.": {"workload": "other"},
    }.items():
        (warning,) = fleet.client.add_schedule("slip", cron="0 3 * * *", **fields).warnings
        assert words in warning
        fleet.client.remove_schedule("slip")
    spaced = {"workload": "detector ", "selector": {" room": "north "}, "seconds": 5}
    assert fleet.client.add_schedule("spaced ", cron="0 3 * * *", **spaced).warnings == []
