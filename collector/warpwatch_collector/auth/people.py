"""Turns a provider's verified claims into a person with a role, or into the reason why they have none."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from warpwatch_collector.auth.tokens import MAX_NAME_CHARS
from warpwatch_collector.settings import OidcSettings
from warpwatch_collector.times import now
from warpwatch_proto.api.fleet import Token

Claims = Mapping[str, Any]

ID_PREFIX = "sso-"  # A token's id is hexadecimal, so it never starts like this.
_NAME_CLAIMS = ("name", "preferred_username", "email", "sub")  # the best first
_MAX_GROUPS_SHOWN = 10


@dataclass(frozen=True)
class Person:
    id: str  # the same at every sign-in, even after a change of name
    name: str
    account: str  # how the provider knows the person, for the audit log
    role: str | None
    refusal: str  # why there is no role

    def caller(self, life: timedelta) -> Token:
        """Routes know every caller as a token. This one is kept only in the session."""
        assert self.role
        return Token(id=self.id, role=self.role, name=self.name, created=now(), expires=now() + life)


def is_person(caller: Token | Person) -> bool:
    return caller.id.startswith(ID_PREFIX)


def needs_userinfo(claims: Claims, settings: OidcSettings) -> bool:
    return _find(claims, settings.groups_claim) is None or "name" not in claims


def person_of(claims: Claims, settings: OidcSettings) -> Person:
    names = {claim: text for claim in _NAME_CLAIMS if (text := one_line(claims.get(claim), MAX_NAME_CHARS))}
    groups = _groups(claims, settings.groups_claim)
    roles = {"admin": settings.admins, "operator": settings.operators, "viewer": settings.viewers}
    role = next((role for role, listed in roles.items() if not groups.isdisjoint(listed)), None)
    digest = hashlib.sha256(ascii((claims["iss"], claims["sub"])).encode()).hexdigest()
    return Person(
        id=ID_PREFIX + digest[:32],
        name=next(iter(names.values()), "unnamed"),
        account=" ".join(f"{claim}={text}" for claim, text in reversed(names.items()) if claim != "name"),
        role=role,
        refusal="" if role else _refusal(claims, settings.groups_claim, groups),
    )


def one_line(value: object, max_chars: int) -> str:
    """A provider's text, without the characters that would break a log's line or steer a terminal."""
    text = value[:max_chars] if isinstance(value, str) else ""
    return "".join(char if char.isprintable() else " " for char in text).strip()


def _groups(claims: Claims, claim: str) -> set[str]:
    if _is_unverified_email(claims, claim):
        return set()
    value = _find(claims, claim)
    return {each for each in (value if isinstance(value, list) else [value]) if isinstance(each, str)}


def _is_unverified_email(claims: Claims, claim: str) -> bool:
    """Many providers let people enter any address as their own."""
    return claim == "email" and claims.get("email_verified") not in (True, "true")


def _find(claims: object, path: str) -> object:
    """A dot leads into a nested claim. It may also be part of a name, as in `https://example.com/groups`."""
    if not isinstance(claims, Mapping):
        return None
    if path in claims:
        return claims[path]
    inner = (_find(claims[key], path[len(key) + 1 :]) for key in claims if path.startswith(f"{key}."))
    return next((value for value in inner if value is not None), None)


def _refusal(claims: Claims, claim: str, groups: set[str]) -> str:
    if groups:
        shown = [repr(group[:MAX_NAME_CHARS]) for group in sorted(groups)[:_MAX_GROUPS_SHOWN]]
        more = f" and {len(groups) - len(shown)} more" if len(groups) > len(shown) else ""
        return f"None of the account's groups has a role here. Its groups are {', '.join(shown)}{more}."
    if _is_unverified_email(claims, claim):
        return "The provider has not verified the account's email address."
    if _find(claims.get("_claim_names"), claim):  # Entra ID does this above 200 groups.
        return "The account is in so many groups that the provider did not list them."
    return f"The account is in no group, or the provider does not send groups in the claim {claim!r}."
