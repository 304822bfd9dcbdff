"""A wrong request to any route is answered in plain sentences, and so is one that a stop interrupts."""

import logging
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.command import warpwatch
from tests.support.waiting import until
from warpwatch_runtime.errors import InputError

PYDANTIC = re.compile(r"\b(body|query|path)\.\w|Input should|String should|Field required|Value error|\^")


@pytest.fixture(scope="module")
def http(collector):
    headers = {"Authorization": f"Bearer {collector.token('admin')}"}
    with httpx.Client(base_url=collector.url, headers=headers, trust_env=False, timeout=100) as http:
        yield http


@pytest.mark.parametrize(
    ("route", "body", "detail"),
    [
        ("captures", {"seconds": 5000}, "The number of seconds must be at most 3,600."),
        ("captures", {"gpu": [0]}, "The value of gpu must be a whole number."),
        ("captures", {"selector": {"site": ""}}, "Each label (selector) must not be empty."),
        ("captures", {"tool": "perf"}, "The value of tool must be 'watch', 'probe', 'nsys' or 'ncu'."),
        ("captures", {"secs": 1}, "This request takes no 'secs'. Check its spelling."),
        ("captures", [], "The request's body must be a JSON object."),
        (
            "schedules",
            {"every_s": 0},
            "The interval (every_s) must be at least 1 second. The name is missing.",
        ),
        ("schedules", {"name": "my nightly"}, "A schedule's name has up to 64 letters"),
        ("captures?since=noon", None, "The value of since must be a time such as 2026-01-31T09:00:00Z."),
        ("views/heat-map?by=colour", None, "The value of by must be one of: workload, "),
    ],
)
def test_a_mistake_is_a_sentence(http, route, body, detail):
    answer = http.request("GET" if body is None else "POST", f"/api/v1/{route}", json=body)
    assert answer.status_code == 400 and answer.json()["detail"].startswith(detail)


def test_no_route_answers_in_pydantics_words(http):
    document, details = http.get("/api/v1/openapi.json").json(), set()
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            names = [each["name"] for each in route.get("parameters", ()) if each["in"] == "query"]
            requests = [{"params": dict.fromkeys(names, "?" * 300)}] if names else []
            if model := re.search(r"schemas/([\w-]+)", str(route.get("requestBody"))):
                fields = document["components"]["schemas"][model[1]]["properties"]
                requests += [{"json": {name: [{}]}} for name in fields]
                requests += [{"content": "{", "headers": {"Content-Type": "application/json"}}]
            for request in requests:
                answer = http.request(method, re.sub(r"{\w+}", "x", path), **request)
                assert answer.status_code < 500, (path, request)
                if answer.status_code == 400:
                    details.add(answer.json()["detail"])
    assert len(details) > 30
    assert not [each for each in details if PYDANTIC.search(each)]


def test_an_empty_id_is_a_sentence(collector):
    with pytest.raises(InputError, match="is empty"):
        collector.client.delete_capture("")


def test_a_flag_that_is_out_of_range_is_a_sentence():
    result = warpwatch("capture", "edge-17", "--seconds", 5000)
    assert result.returncode == 2 and "--seconds must be more than 0 and at most 3,600." in result.stderr


def test_a_stop_answers_those_who_wait_and_logs_no_error(fleet, http, caplog):
    request = fleet.host().asked()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(http.get, f"/api/v1/captures/{request.id}?after=99&wait_s=60")
        until(lambda: ("id", request.id) in fleet.captures._changes._watches)
        fleet.restart()
    answer = waiting.result()
    assert answer.status_code == 503 and "restarting or stopping" in answer.json()["detail"]
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
