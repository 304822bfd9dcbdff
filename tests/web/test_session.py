"""The cookie, the checks on its use, and the headers that confine a browser."""

import re

import httpx
import pytest

from tests.support.capture_fleet import LocalCollector

PAGE = {"X-Warpwatch-Page": "1"}
QUERY = {"sql": "SELECT 1"}


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with LocalCollector(tmp_path_factory.mktemp("session")) as collector:
        yield collector


@pytest.fixture
def http(collector):
    with httpx.Client(base_url=f"{collector.url}/api/v1", timeout=120) as http:
        yield http


def sign_in(http, token, **headers):
    return http.post("/session", json={"token": token}, headers=PAGE | headers)


def test_the_cookie_is_confined_and_is_no_token(collector, http):
    answer = sign_in(http, token := collector.token("admin"))
    flags = set(answer.headers["set-cookie"].lower().split("; "))
    assert {"httponly", "samesite=strict"} <= flags and "secure" not in flags
    (secret,) = http.cookies.values()
    assert secret not in token and secret not in str(
        collector.parts.database.select("SELECT body FROM records")
    )
    assert http.get("/hosts").status_code == 200
    assert http.get("/hosts", headers={"Authorization": f"Bearer {secret}"}).status_code == 401


def test_a_session_outlasts_a_restart_but_not_signing_out(collector, http):
    cookie = {"Cookie": sign_in(http, collector.token("viewer")).headers["set-cookie"].partition(";")[0]}
    collector.restart()
    assert http.get("/session").json()["caller"]["role"] == "viewer"
    assert http.delete("/session", headers=PAGE).json()["caller"] is None
    assert http.get("/hosts", headers=cookie).status_code == 401


@pytest.mark.parametrize(
    "headers",
    [
        {},
        PAGE | {"Origin": "http://other.example"},
        PAGE | {"Origin": "http://127.0.0.1:1"},
        PAGE | {"Origin": "null"},
        PAGE | {"Sec-Fetch-Site": "same-site"},
        PAGE | {"Host": "rebound.example", "Origin": "http://rebound.example"},
        PAGE | {"Host": "[:"},
    ],
)
def test_only_our_own_pages_may_use_the_cookie_or_sign_in(collector, http, headers):
    sign_in(http, token := collector.token("admin"))
    assert http.post("/query", json=QUERY, headers=PAGE | {"Origin": collector.url}).status_code == 200
    assert http.post("/query", json=QUERY, headers=headers).status_code == 403
    assert http.post("/session", json={"token": token}, headers=headers).status_code == 403


def test_a_proxy_is_known_by_public_url(collector, http, monkeypatch):
    outside, token = {"Host": "gpus.example", "Origin": "https://gpus.example"}, collector.token("viewer")
    assert "public_url" in sign_in(http, token, **outside).json()["detail"]
    monkeypatch.setitem(vars(collector.parts.settings), "public_url", "https://GPUs.example:443/")
    assert "; Secure" in sign_in(http, token, **outside).headers["set-cookie"]
    assert sign_in(http, token, Origin=outside["Origin"]).status_code == 200  # one that rewrites Host


def test_a_viewers_cookie_changes_nothing_on_any_route(collector, http):
    sign_in(http, collector.token("viewer"))
    statuses = {
        (method, path): http.request(
            method, collector.url + re.sub(r"\{\w+\}", "x", path), json={}, headers=PAGE
        )
        for path, methods in http.get("/openapi.json").json()["paths"].items()
        for method in methods
        if method != "get" and not path.endswith("/session")
    }
    assert len(statuses) > 10
    assert not [route for route, answer in statuses.items() if "role" not in answer.json().get("detail", "")]


def test_files_are_confined_cached_and_only_the_dashboards(collector):
    answer = httpx.get(collector.url)
    policy = answer.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
    assert httpx.get(collector.url, headers={"If-None-Match": answer.headers["etag"]}).status_code == 304
    assert httpx.get(f"{collector.url}/static/..%2Fassets.py").status_code == 404


def test_single_sign_on_is_off_until_it_is_set_up(http):
    assert http.get("/session").json()["sso_url"] is None
    for route in ("/session/oidc", "/session/oidc/callback?code=c&state=s"):
        assert "is not set up" in http.get(route).text


def test_a_page_whose_cookie_has_expired_is_not_told_to_make_a_token(http):
    assert "session has ended" in http.get("/hosts", headers=PAGE).text
    assert "warpwatch token --data DIR" in http.get("/hosts").text
