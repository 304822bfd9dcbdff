import re
import subprocess
from itertools import pairwise

from tests.support.paths import ROOT

STUBS = ROOT / "proto" / "warpwatch_proto"


def test_the_stubs_are_fresh(tmp_path):
    subprocess.run([ROOT / "scripts" / "stubs", tmp_path], check=True)
    fresh = {path.name: path.read_text() for path in tmp_path.rglob("*_pb2*")}
    assert fresh == {path.name: path.read_text() for path in STUBS.glob("*/*_pb2*")}, "run `make stubs`"


def test_every_field_has_a_comment():
    for path in STUBS.glob("*/*.proto"):
        lines = path.read_text().splitlines()
        for above, line in pairwise(lines):
            if re.match(r" +[\w<][\w<>,. ]+ \w+ = \d+;", line):
                assert "//" in above or "//" in line, f"{path.name}: {line.strip()}"
