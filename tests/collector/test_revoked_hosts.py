"""A revoked host joins again only with a token that was made after its revocation."""

import asyncio
from datetime import timedelta
from unittest import mock

import pytest

from tests.support.capture_fleet import LocalCollector
from warpwatch_agent.enrolment import enrol
from warpwatch_collector.auth.authority import Authority
from warpwatch_collector.auth.enrolments import KIND
from warpwatch_collector.auth.tokens import mint
from warpwatch_collector.store.records import Records
from warpwatch_collector.times import now
from warpwatch_proto.join_token import JoinToken
from warpwatch_runtime.errors import WarpwatchError


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with LocalCollector(tmp_path_factory.mktemp("revoked")) as collector:
        yield collector


def join(collector, host, token, state=None):
    (folder := collector.folder / (state or host)).mkdir(exist_ok=True)
    assert asyncio.run(enrol(collector.grpc, JoinToken.parse(token), host, folder)).host == host


def refused(host):
    return pytest.raises(WarpwatchError, match=f"'{host}' was revoked on .* a token that was made after that")


def earlier_token(collector):
    """An earlier release's certificate has no time of making."""
    issue = Authority._issue
    with mock.patch.object(Authority, "_issue", lambda ca, name, use: issue(ca, name.rsplit(" ", 1)[0], use)):
        return collector.token("agent")


def test_every_older_token_is_refused_under_either_name_and_after_the_host_is_back(collector):
    used, unused = collector.token("agent"), collector.token("agent")
    join(collector, "a", used)
    collector.client.revoke_host("a")
    for host, token, state in (("a", used, "a"), ("a", unused, "wiped"), ("renamed", used, "a")):
        with refused("a"):
            join(collector, host, token, state)
    join(collector, "another", used)

    join(collector, "a", new := collector.token("agent"))
    join(collector, "a", new)  # as when the answer was lost
    with refused("a"):
        join(collector, "a", used)


def test_a_new_token_works_before_it_is_listed(collector):
    """It may have been made in the data folder of another collector."""
    join(collector, "b", collector.token("agent"))
    collector.client.revoke_host("b")
    join(collector, "b", mint(collector.parts.authority, "agent", "elsewhere", None)[1])


def test_the_hosts_own_token_is_refused_though_its_clock_was_ahead(collector):
    with mock.patch("warpwatch_collector.auth.tokens.now", lambda: now() + timedelta(hours=1)):
        token = collector.token("agent")
    join(collector, "c", token)
    collector.client.revoke_host("c")
    with refused("c"):
        join(collector, "c", token)


def test_it_holds_after_a_restart_and_for_what_earlier_releases_stored(collector):
    old = [earlier_token(collector), collector.token("agent")]
    join(collector, "d", old[0])
    collector.client.revoke_host("d")
    earlier_record = {"id": "0" * 16, "enrolled": "2025-01-01T00:00:00Z", "revoked": True}
    Records(collector.parts.database, KIND, dict).put("e", earlier_record)
    new = earlier_token(collector)
    collector.restart()
    for host in "de":
        for token in old:
            with refused(host):
                join(collector, host, token)
        join(collector, host, new)
        with refused(host):
            join(collector, host, old[1])
