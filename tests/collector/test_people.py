"""The settings of single sign-on, and the roles that they give to the claims of common providers."""

import subprocess
import sys

import pytest

from warpwatch.settings import load
from warpwatch_collector.audit import who
from warpwatch_collector.auth.oidc import Provider
from warpwatch_collector.auth.people import person_of
from warpwatch_collector.settings import CollectorSettings, OidcSettings
from warpwatch_runtime.errors import InputError

TABLE = '[collector.oidc]\nissuer = "https://login.example.com"\nclient_id = "warpwatch"\n'


def person(claims, claim="groups"):
    settings = OidcSettings(groups_claim=claim, admins=("a",), operators=("o", "/o"), viewers=("v",))
    return person_of({"iss": "https://login.example.com", "sub": "1"} | claims, settings)


def configured(folder, text):
    (file := folder / "warpwatch.toml").write_text(text)
    return Provider(load(CollectorSettings, "collector", file).oidc).settings


@pytest.mark.parametrize(
    ("claim", "claims", "role"),
    [
        ("groups", {"groups": ["v", "a", "o"]}, "admin"),
        ("groups", {"groups": [None, {"a": 1}, ["a"], "/o"]}, "operator"),
        ("groups", {"groups": "v"}, "viewer"),
        ("realm_access.roles", {"realm_access": {"roles": ["o"]}}, "operator"),
        ("resource_access.gpus.lan.roles", {"resource_access": {"gpus.lan": {"roles": ["a"]}}}, "admin"),
        ("https://example.com/groups", {"https://example.com/groups": ["v"]}, "viewer"),
        ("email", {"email": "a", "email_verified": True}, "admin"),
    ],
)
def test_the_highest_role_of_any_group_wins(claim, claims, role):
    assert person(claims, claim).role == role


@pytest.mark.parametrize(
    ("claim", "claims", "cause"),
    [
        ("groups", {"roles": ["a"]}, "does not send groups in the claim 'groups'"),
        ("groups", {"groups": {"a": True}}, "in no group"),
        ("groups", {"groups": "a v"}, "Its groups are 'a v'."),
        ("groups", {"groups": ["A", *map(str, range(500))]}, "and 491 more"),
        ("groups", {"_claim_names": {"groups": "src1"}}, "so many groups"),
        ("realm_access.roles", {"realm_access": "a"}, "in no group"),
        ("email", {"email": "a", "email_verified": "false"}, "has not verified"),
        ("email", {"email": "a"}, "has not verified"),
    ],
)
def test_anyone_else_is_refused_with_the_cause(claim, claims, cause):
    refused = person(claims, claim)
    assert refused.role is None and cause in refused.refusal


def test_nobody_is_admitted_by_default():
    assert person_of({"iss": "i", "sub": "1", "groups": ["admin", "admins", ""]}, OidcSettings()).role is None


def test_a_name_is_one_short_line_and_namesakes_are_told_apart():
    assert person({"name": "A\n\x1b[2J\ud800" + "x" * 500}).name == "A  [2J " + "x" * 93
    assert person({"name": " ", "preferred_username": 7, "email": "e@example.com"}).name == "e@example.com"
    assert who(person({"name": "A"})) != who(person({"name": "A", "sub": "2"}))
    assert person({"name": "A"}).id == person({"name": "B"}).id


def test_variables_complete_a_files_table(tmp_path, monkeypatch):
    for key, value in {"ISSUER": "http://[::1]:1", "CLIENT_ID": "c", "CLIENT_SECRET": "hidden\n"}.items():
        monkeypatch.setenv(f"WARPWATCH_OIDC_{key}", value)
    settings = configured(tmp_path, '[collector.oidc]\nadmins = ["GPU admins"]')
    assert (settings.secret(), settings.admins) == ("hidden", ("GPU admins",))
    assert "hidden" not in repr(settings)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[collector.oidc]", "'issuer' is missing"),
        (TABLE.replace("https", "http"), "Only loopback may use http"),
        (TABLE.replace("//", "//user:31337@"), "issuer must be like"),
        (TABLE.replace(".com", ".com/.well-known/openid-configuration"), "must end before"),
        (TABLE + "client_secret = 31337", "client_secret must be text in quotes"),
        ('[[collector.oidc]]\nclient_secret = "31337"', "must be a table, not a list of tables"),
        (TABLE + 'client_secret = "31337"\nclient_secret_file = "FOLDER/lines"', "not both"),
        (TABLE + 'client_secret_file = "FOLDER/absent"', "No such file"),
        (TABLE + 'client_secret_file = "FOLDER/lines"', "on one line"),
        (TABLE + 'ca_file = "FOLDER/lines"', "no certificate"),
        (TABLE + 'admins = "gpu-admins"', "must be a list"),
        (TABLE + 'viewers = [""]', "is empty"),
        (TABLE + "session_hours = 1000", "14 days"),
    ],
    ids=lambda text: text[-20:].replace("31337", ""),
)
def test_a_wrong_setting_is_named_at_the_start_and_no_secret_is_quoted(tmp_path, text, cause):
    (tmp_path / "lines").write_text("31337\n31337\n")
    with pytest.raises(InputError, match=cause) as error:
        configured(tmp_path, text.replace("FOLDER", str(tmp_path)))
    assert "31337" not in str(error.value)


def test_a_collector_without_single_sign_on_does_not_load_its_libraries():
    code = "import sys, warpwatch_collector.app; print({'authlib', 'joserfc'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
