"""Notes keep their authors, across restarts and releases."""

import json
from datetime import timedelta

import pytest

from warpwatch_collector.control.incidents import models
from warpwatch_proto.api.incidents import IncidentNote
from warpwatch_runtime.errors import InputError

HOUR = timedelta(hours=1)


def test_the_note_of_an_earlier_release_is_kept_and_given_to_nobody(rig):
    rig.report("1")
    (row,) = rig.database.select("SELECT body FROM records WHERE kind = 'incident'").to_pylist()
    old = {name: value for name, value in json.loads(row["body"]).items() if name != "notes"}
    rig.incidents._records._write({"1": json.dumps(old | {"note": "rolling back", "silenced_by": "first"})})
    rig.restart()
    rig.incidents.acknowledge("1", "second", "rolled back")
    rig.restart()
    earlier, later = rig.incidents.get("1").notes
    assert (earlier, later.text, later.by) == (IncidentNote("rolling back"), "rolled back", "second")


def test_a_blank_note_is_none_and_ones_own_earlier_action_is_no_news(rig):
    rig.report("1")
    rig.incidents.acknowledge("1", "me", "mine")
    silenced = rig.incidents.silence("1", "me", HOUR, "  ")
    assert (silenced.note, len(silenced.notes), silenced.notice) == ("mine", 1, None)


def test_an_incident_that_comes_back_in_a_silence_has_the_silences_note(rig):
    rig.report("1")
    rig.incidents.silence("1", "first", HOUR, "a planned test")
    rig.incidents.acknowledge("1", "second", "seen")
    assert [(note.text, note.by) for note in rig.report("2", 60).notes] == [("a planned test", "first")]


def test_a_note_too_many_is_refused_and_changes_nothing(rig, monkeypatch):
    monkeypatch.setattr(models, "MAX_NOTES", 1)
    rig.report("1")
    rig.incidents.acknowledge("1", "me", "one")
    with pytest.raises(InputError, match="at most 1 notes"):
        rig.incidents.silence("1", "me", HOUR, "two")
    assert not rig.incidents.get("1").silenced_until
    assert rig.incidents.silence("1", "me", HOUR, None).is_silenced
