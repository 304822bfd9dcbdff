"""Single sign-on with a real provider, behind a TLS proxy."""

import html
import logging
import socket
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from unittest import mock

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.browser import press, settled, tab
from tests.support.capture_fleet import LocalCollector
from tests.support.fleet import free_port
from tests.support.oidc_provider import SECRET, OidcProvider, needs_provider, tls_proxy
from warpwatch_collector.api.single_sign_on import MAX_ATTEMPTS, START_PATH
from warpwatch_collector.auth import provider_http, sessions, sign_in_attempt
from warpwatch_collector.auth.tokens import BadTokenError
from warpwatch_collector.times import now

pytestmark = needs_provider

FAULTS = {
    "expired": ({"claims": {"iat": 1_700_000_000, "exp": 1_700_000_600}}, "ID token has expired"),
    "no-expiry": ({"claims": {"exp": None}}, "'exp'"),
    "other-client": ({"claims": {"aud": "another"}}, "'aud'"),
    "other-issuer": ({"claims": {"iss": "https://another.example"}}, "'iss'"),
    "other-nonce": ({"claims": {"nonce": "another"}}, "'nonce'"),
    "other-access-token": ({"claims": {"at_hash": "another"}}, "'at_hash'"),
    "other-user": ({"claims": {"sub": "another", "groups": None}}, "details of another user"),
    "other-key": ({"other_key": True}, "not signed with any of the provider's keys"),
    "unsigned": ({"header": {"alg": "none"}}, "'none'"),
    "shared-key": ({"header": {"alg": "HS256"}}, "'HS256'"),
}
ACCOUNTS = {
    "an-admin": {"claims": {"name": "An <b>Admin</b>", "groups": ["staff", "gpu-admins", "gpu-operators"]}},
    "an-operator": {"claims": {"name": "An Operator"}, "userinfo": {"groups": ["staff", "gpu-operators"]}},
    "a-viewer": {"claims": {"name": "A Viewer", "email": "a-viewer@example.com", "groups": "staff"}},
    "an-outsider": {"claims": {"name": "An Outsider"}},
    **{name: {"claims": {"groups": ["staff"]}, "fault": fault} for name, (fault, _) in FAULTS.items()},
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The collector starts first, while the provider is still down."""
    folder, port = tmp_path_factory.mktemp("sso"), free_port()
    site = LocalCollector(folder)
    site.public_url = f"https://127.0.0.1:{port}"
    site.provider = provider = OidcProvider(folder, [site.public_url, site.url], ACCOUNTS)
    site._settings = replace(site._settings, public_url=site.public_url, oidc=provider.settings)
    with site, provider, tls_proxy(port, provider.pem, site.url):
        yield site


@pytest.fixture
def http(site):
    with site.provider.browser() as http:
        yield http


@contextmanager
def visitor(browser, site, *statuses):
    """Chromium reports each refused request, and the provider has no icon."""
    allowed = (site.provider.issuer, "404", *statuses)
    with tab(browser, site.public_url, allowed_errors=allowed, ignore_https_errors=True) as page:
        yield page


def give_account(page, account):
    page.get_by_label("Account").fill(account)
    press(page, "Go")


def sign_in(page, account, route="/"):
    page.goto(f"/#{route}")
    press(page, "Use single sign-on")
    give_account(page, account)


def finish(site, http, account, **params):
    return http.get(site.provider.answer(http, site.public_url, account, **params))


def caller(site, http):
    return http.get(f"{site.public_url}/api/v1/session").json()["caller"]


def changed(settings, **changes):
    return mock.patch.dict(vars(settings), changes)


@pytest.mark.parametrize(
    ("role", "account", "statuses"),
    [
        ("admin", "an-admin", [200, 200]),
        ("operator", "an-operator", [200, 403]),
        ("viewer", "a-viewer", [403, 403]),
    ],
)
def test_each_role_signs_in_at_the_page_asked_for_and_is_named_in_the_audit_log(
    browser, site, role, account, statuses
):
    name, route = ACCOUNTS[account]["claims"]["name"], "/hosts?range=1h&label=site%3Da+b"
    with visitor(browser, site, "403") as page:
        sign_in(page, account, route)
        settled(page)
        assert page.url == f"{site.public_url}/#{route}"
        expect(page.locator(".who")).to_have_text(f"{name} · {role}")
        status = "route => fetch(`/api/v1/${route}`).then((answer) => answer.status)"
        assert [page.evaluate(status, route) for route in ("audit", "tokens")] == statuses
        press(page, "Sign out")
        expect(page.get_by_role("button", name="Use single sign-on")).to_be_visible()
    last, *refused, first = site.client.audit(who=f"{name} (sso ", limit=2 + statuses.count(403))
    assert (first.action, last.action) == ("sign_in", "sign_out")
    assert first.detail.startswith(f"role={role} sub={account}")
    assert all(f"you have the {role} role" in entry.detail for entry in refused)


def test_a_person_in_no_group_is_told_so_and_can_use_another_account(browser, site):
    with visitor(browser, site, "403") as page:
        sign_in(page, "an-outsider", "/hosts")
        expect(page.get_by_role("alert")).to_contain_text("An Outsider may not use this warpwatch")
        expect(page.get_by_role("alert")).to_contain_text("in no group")
        assert page.evaluate("() => fetch('/api/v1/session').then((a) => a.json())")["caller"] is None
        page.get_by_role("link", name="Use another account").click()
        give_account(page, "a-viewer")
        expect(page.locator(".who")).to_have_text("A Viewer · viewer")
        assert page.url.endswith("/#/hosts")
    assert [entry.action for entry in site.client.audit(who="An Outsider")] == ["refused"]


def test_a_wrong_state_a_refusal_and_an_expired_token_each_say_the_cause(browser, site, http):
    with visitor(browser, site, "400", "424") as page:
        page.goto(START_PATH)  # This browser has a sign-in under way, but the answer is to another's.
        page.goto(str(site.provider.answer(http, site.public_url, "an-admin")))
        expect(page.get_by_role("alert")).to_contain_text("does not belong to a sign-in that this browser")
        for account, cause in [("unknown", "<b>no such account</b>"), ("expired", "ID token has expired")]:
            page.get_by_role("link", name="Try again").click()
            give_account(page, account)
            expect(page.get_by_role("alert")).to_contain_text(cause)
        page.get_by_role("link", name="Sign in with a token").click()
        expect(page.locator(".sign-in")).to_contain_text("warpwatch token --data DIR --role admin")


def test_tokens_and_sessions_work_while_the_provider_is_down_and_after_a_restart(browser, site, http):
    finish(site, http, "an-operator")
    unfinished = site.provider.answer(http, site.public_url, "an-operator")
    site.provider.__exit__()
    try:
        site.restart()
        assert caller(site, http)["name"] == "An Operator"
        assert "cannot be reached" in http.get(unfinished).text
        assert site.client.info().caller.role == "admin"
        with visitor(browser, site, "424") as page:
            page.goto("/#/hosts")
            press(page, "Use single sign-on")
            expect(page.get_by_role("alert")).to_contain_text("cannot be reached from the collector")
            page.get_by_role("link", name="Sign in with a token").click()
            page.get_by_label("Token").fill(site.token("viewer"))
            press(page, "Sign in")
            expect(page.locator(".who")).to_have_text("viewer")
            assert page.url.endswith("/#/hosts")
    finally:
        site.provider.__enter__()
    assert finish(site, http, "a-viewer").status_code == 303  # with the provider's new key


@pytest.mark.parametrize("account", FAULTS)
def test_an_id_token_with_any_fault_admits_nobody(site, http, account):
    assert FAULTS[account][1] in html.unescape(finish(site, http, account).text)
    assert caller(site, http) is None


def test_an_answer_works_once_and_only_in_time(site, http):
    answer = site.provider.answer(http, site.public_url, "a-viewer")
    before = httpx.Cookies(http.cookies)
    with mock.patch.object(sign_in_attempt, "ATTEMPT_LIFE_S", -1):
        assert http.get(answer).status_code == 400
    assert http.get(answer.copy_set_param("state", "é")).status_code == 400
    flags = http.get(answer).headers.get_list("set-cookie")[0].lower().split("; ")
    assert {"httponly", "secure", "samesite=strict", f"max-age={8 * 3600}"} <= set(flags)
    assert http.get(answer).status_code == 400
    http.cookies = before
    assert "invalid_grant" in http.get(answer).text


def test_tabs_sign_in_side_by_side_and_abandoned_attempts_do_not_pile_up(site, http):
    for _ in range(MAX_ATTEMPTS + 2):
        http.get(site.public_url + START_PATH)
    answers = [site.provider.answer(http, site.public_url, "a-viewer", page=f"#/{n}") for n in range(2)]
    assert sum(cookie.path == START_PATH for cookie in http.cookies.jar) == MAX_ATTEMPTS
    assert [http.get(answer).headers["location"] for answer in answers] == ["/#/0", "/#/1"]


@pytest.mark.parametrize(
    ("page", "location"),
    [
        ("https://another.example/", "/#/"),
        ("/another.example", "/#/"),
        ("#token=ww1", "/#/"),
        ("#/hosts/é\r\nA: b", "/#/hosts/%C3%A9%0D%0AA:%20b"),
        ("#/query?sql=" + "x" * 5000, "/#/query"),
    ],
    ids=["address", "path", "token", "line break", "long"],
)
def test_a_sign_in_returns_only_to_the_dashboard(site, http, page, location):
    assert finish(site, http, "a-viewer", page=page).headers["location"] == location


def test_a_session_ends_in_time_and_with_the_settings_that_admitted_it(site, http):
    finish(site, http, "an-admin")
    (secret,) = (cookie.value for cookie in http.cookies.jar if cookie.path == "/api/v1")
    parts, settings = site.parts, site.provider.settings
    rotated = replace(settings, client_secret_file=None, client_secret="new")
    assert sessions.Sessions(parts.database, parts.tokens, rotated).verify(secret).role == "admin"
    for other in (None, replace(settings, admins=()), replace(settings, issuer="https://another.example")):
        with pytest.raises(BadTokenError, match="settings of single sign-on have changed"):
            sessions.Sessions(parts.database, parts.tokens, other).verify(secret)
    with mock.patch.object(sessions, "now", lambda: now() + timedelta(hours=8)):
        assert "session has ended" in http.get(f"{site.public_url}/api/v1/hosts").text

    sessions.Sessions(parts.database, parts.tokens, replace(settings, session_hours=1)).end_unadmitted()
    with pytest.raises(BadTokenError, match="session has ended"):
        sessions.Sessions(parts.database, parts.tokens, settings).verify(secret)


def test_without_public_url_the_provider_calls_the_name_that_the_browser_used(site, http):
    with changed(site.parts.settings, public_url=None):
        assert http.get(f"{site.url}/api/v1/session").json()["sso_url"] == START_PATH
        assert http.get(site.provider.answer(http, site.url, "a-viewer")).status_code == 303
        assert "Set public_url" in http.get(site.url + START_PATH, headers={"Host": "gpus.example"}).text


def test_a_public_client_needs_no_secret(site, http):
    with changed(site.provider.settings, client_id="public", client_secret_file=None):
        assert finish(site, http, "a-viewer").status_code == 303


def test_a_wrong_secret_is_named_as_the_cause_and_never_shown(site, http, caplog):
    caplog.set_level(logging.DEBUG)
    file = site.provider.settings.client_secret_file
    file.write_text(wrong := "an-outdated-secret")
    try:
        page = finish(site, http, "a-viewer").text
    finally:
        file.write_text(SECRET)
    assert "Check client_id and the client secret" in page and "not (the secret)" in caplog.text
    assert finish(site, http, "a-viewer").status_code == 303
    shown = page + caplog.text + http.get(f"{site.public_url}/api/v1/info").text
    assert wrong not in shown and SECRET not in shown


def test_a_wrong_issuer_or_a_silent_provider_is_named_as_the_cause(site, http, monkeypatch):
    def problem(issuer):
        with changed(site.provider.settings, issuer=issuer):
            return http.get(site.public_url + START_PATH).text

    issuer = site.provider.issuer
    assert "certificate that the collector does not trust" in problem(
        issuer.replace("localhost", "127.0.0.1")
    )
    assert "refused to give its configuration" in problem(f"{issuer}/realms/mistyped")
    assert "calls itself" in problem(issuer.replace("localhost", "LOCALHOST"))
    monkeypatch.setattr(provider_http, "MAX_ANSWER_BYTES", 100)
    assert "which is the limit" in problem(issuer)
    monkeypatch.setattr(provider_http, "TIMEOUT_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "did not answer" in problem(f"http://127.0.0.1:{silent.getsockname()[1]}")
