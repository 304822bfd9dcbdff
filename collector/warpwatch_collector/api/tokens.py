"""Making, listing and revoking tokens."""

from dataclasses import replace
from datetime import timedelta

from fastapi import APIRouter
from pydantic import BaseModel, Field

from warpwatch_collector.api.access import Admin, audited
from warpwatch_collector.api.parts import TheAudit, TheTokens
from warpwatch_collector.audit import who
from warpwatch_collector.auth.tokens import Role, checked_name
from warpwatch_proto.api.fleet import Token
from warpwatch_proto.limits import wire_text

router = APIRouter(prefix="/tokens", tags=["tokens"])


class TokenRequest(BaseModel, extra="forbid"):
    role: Role
    name: str
    ttl_s: float | None = Field(None, gt=0, le=10 * 365 * 86_400)


@router.get("")
def list_tokens(tokens: TheTokens, _: Admin) -> list[Token]:
    return tokens.all()


@router.post("", status_code=201, dependencies=[audited("token_create", "role", "name")])
def create_token(request: TokenRequest, tokens: TheTokens, _: Admin) -> Token:
    life = timedelta(seconds=request.ttl_s) if request.ttl_s else None
    token, secret = tokens.create(request.role, checked_name(request.name), life)
    return replace(token, secret=secret)


@router.post("/{id}/revoke")
def revoke_token(id: str, tokens: TheTokens, audit: TheAudit, caller: Admin) -> Token:
    """The hosts that have joined with a join token stay enrolled."""
    audit.note_or_postpone(who(caller), "token_revoke", wire_text(f"id={id}"))
    return tokens.revoke(id)
