"""Every field of every detector's evidence has words and units."""

import ast
from pathlib import Path

import pytest

from warpwatch_analysis import telemetry
from warpwatch_analysis.telemetry.anomalies import anomaly
from warpwatch_analysis.telemetry.detectors import hardware, saturated
from warpwatch_analysis.telemetry.detectors.registry import DETECTORS
from warpwatch_analysis.telemetry.evidence import FIELDS, MEASURES, NOT_LISTED, facts

TELEMETRY = Path(telemetry.__file__).parent
SOURCES = [*TELEMETRY.glob("detectors/*.py"), TELEMETRY / "anomalies" / "wording.py"]


def fields_in(source):
    """The keywords of `symptom`, the keys that are stored in `evidence`, and those of dicts that join it."""

    def key(node):
        return (
            node.value if isinstance(node, ast.Constant) else getattr(anomaly, getattr(node, "id", ""), None)
        )

    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "symptom":
            yield from (each.arg or "**" for each in node.keywords if each.arg != "badness")
        elif isinstance(node, ast.Subscript) and ast.unparse(node.value).endswith("evidence"):
            yield key(node.slice)
        elif isinstance(node, ast.FunctionDef) and "evidence" in ast.unparse(node):
            dicts = (each for each in ast.walk(node) if isinstance(each, ast.Dict))
            yield from (key(name) for each in dicts for name in each.keys)


def test_no_detector_has_a_field_without_wording():
    found = {name for path in SOURCES for name in fields_in(path.read_text())} - {None}
    assert found - {*FIELDS, *NOT_LISTED} == set(), "word these in telemetry/evidence.py"
    assert FIELDS.keys() - MEASURES.keys() <= found, "no detector has these any more"


@pytest.mark.parametrize("path", [path for path in SOURCES if path.stem in DETECTORS], ids=lambda p: p.stem)
def test_every_measure_has_wording(path):
    for call in ast.walk(ast.parse(path.read_text())):
        for keyword in getattr(call, "keywords", ()):
            if keyword.arg == "metric" and isinstance(keyword.value, ast.Constant):
                assert (keyword.value.value or DETECTORS[path.stem].own_measure) in MEASURES


def test_every_fault_and_engine_has_wording():
    assert {*hardware._FAULTS, *saturated._ENGINES} <= MEASURES.keys()


@pytest.mark.parametrize(
    ("kind", "evidence", "lines"),
    [
        (
            "idle_allocated",
            {"metric": "util_pct", "value": 0.0, "expected": 94.4, "mem_used_mib": 57_508, "gpus": 1},
            ["Utilisation: 0%, against 94% before", "GPU memory in use: 56.2 GiB"],
        ),
        (
            "silent",
            {"metric": None, "value": 1318, "expected": 30, "agent_connected": False},
            ["Silence when detected: 22 minutes, against 30 seconds between samples", "Agent connected: no"],
        ),
        (
            "throttled",
            {"metric": "sm_clock_mhz", "value": 1067.0, "expected": None, "temp_c": 88.0, "reason": "heat"},
            ["SM clock: 1,067 MHz", "Temperature: 88 °C", "Throttled by: heat"],
        ),
        (
            "hardware",
            {"metric": "gpu_lost", "value": 1, "expected": 0, "xids": [79, 9999], "after_first_s": 0},
            [
                "Off the bus or not answering: yes",
                "All driver errors: Xid 79: the GPU has fallen off the bus; Xid 9999",
            ],
        ),
        (
            "hardware",
            {"metric": "xid", "value": 9999, "expected": 0, "xids": [9999], "first_fault": "Xid 9999"},
            ["Driver error: Xid 9999"],
        ),
        (
            "efficiency_drop",
            {"metric": None, "value": 1500.0, "expected": 240.0, "hung_from": "2026-01-02T03:04:05Z"},
            ["Step time: 1.5 s, against 240 ms before", "Job hung from: 2026-01-02 03:04 UTC"],
        ),
        ("hung", {"from_another_release": 3}, ["From another release: 3"]),
    ],
)
def test_facts_read_as_words_with_units(kind, evidence, lines):
    assert [f"{fact.label}: {fact.text}" for fact in facts(DETECTORS[kind], evidence)] == lines
