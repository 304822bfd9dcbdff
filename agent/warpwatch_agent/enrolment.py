"""Trades a join token for this host's own certificate."""

import asyncio
import dataclasses
import hashlib
import logging
import os
import socket
import ssl
from itertools import cycle
from pathlib import Path

import grpc

from warpwatch_agent.backoff import Backoff
from warpwatch_agent.identity import CLAIM_FILE, Identity, this_machine
from warpwatch_agent.link import REFUSALS, Link, why
from warpwatch_proto.join_token import JoinToken, pem
from warpwatch_proto.v1 import agent_pb2, agent_pb2_grpc
from warpwatch_runtime.address import Address, addresses
from warpwatch_runtime.durable import write_durably
from warpwatch_runtime.errors import InputError, WarpwatchError

log = logging.getLogger(__name__)

_TIMEOUT_S = 10
_MAX_TOKEN_CHARS = 16_384
_FINAL = (*REFUSALS, grpc.StatusCode.ALREADY_EXISTS, grpc.StatusCode.INVALID_ARGUMENT)


async def enrol(
    collectors: str, token: JoinToken, host: str, state: Path, node_token_file: Path | None = None
) -> Identity:
    """Wait for the collector as long as it takes. A refusal is final."""
    request = agent_pb2.EnrolRequest(host=host, claim=_claim(state))
    backoff, said = Backoff(), set()
    for collector in cycle(addresses(collectors)):
        if node_token_file:  # The kubelet replaces the token before it expires.
            request.node_token = read_token(node_token_file)
        try:
            identity = await _ask(collector, token, request)
            break
        except grpc.aio.AioRpcError as error:
            if error.code() in _FINAL:
                raise WarpwatchError(
                    f"The collector refused to enrol this agent. {error.details()}"
                ) from error
            reason = why(error)
        except ssl.SSLError:
            reason = "it does not speak TLS. Is that the collector's --grpc address, and not its --http one?"
        except OSError as error:
            reason = error.strerror or str(error)
        if (collector, reason) not in said:
            said.add((collector, reason))
            log.warning("Cannot enrol with %s, and will keep trying: %s", collector, reason)
        await backoff.wait()
    identity.save(state)
    log.info("Enrolled with %s as %s.", collector, host)
    return identity


def read_token(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.read(_MAX_TOKEN_CHARS).strip()
    except OSError as error:
        raise InputError(f"Cannot read the token in {path}: {error.strerror}.") from error


async def _ask(collector: str, token: JoinToken, request: agent_pb2.EnrolRequest) -> Identity:
    chain = await asyncio.to_thread(_server_chain, Address.parse(collector))
    ca = next((der for der in chain if hashlib.sha256(der).digest() == token.ca_sha256), None)
    if ca is None:
        raise WarpwatchError(
            f"The join token is not for the collector at {collector}: its CA has another fingerprint. "
            "Check the address, or make a token there with `warpwatch token --role agent`."
        )
    guest = Identity(request.host, pem("CERTIFICATE", ca), token.certificate_pem, token.key_pem)
    async with Link(collector, guest).channel as channel:
        issued = await agent_pb2_grpc.AgentsStub(channel).Enrol(request, timeout=_TIMEOUT_S)
    return Identity(request.host, guest.ca, issued.certificate, issued.key, this_machine())


async def renew(link: Link, state: Path) -> None:
    issued = await agent_pb2_grpc.AgentsStub(link.channel).Renew(agent_pb2.RenewRequest(), timeout=_TIMEOUT_S)
    identity = dataclasses.replace(link.identity, certificate=issued.certificate, key=issued.key)
    try:
        identity.save(state)
    except OSError as error:  # the old one has months left, and the collector will ask again
        log.error("Cannot save the renewed certificate in %s: %s.", state, error.strerror)
    else:
        log.info("Renewed this host's certificate.")
        link.identity = identity
        link.reconnect()


def _server_chain(address: Address) -> list[bytes]:
    """The certificates that a server shows, unverified: nothing is sent, and the caller checks them."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    with socket.create_connection(address, _TIMEOUT_S) as plain, context.wrap_socket(plain) as tls:
        if hasattr(tls, "get_unverified_chain"):
            return list(tls.get_unverified_chain())
        chain = tls._sslobj.get_unverified_chain()  # type: ignore[attr-defined]  # public from Python 3.13
        return [ssl.PEM_cert_to_DER_cert(certificate.public_bytes()) for certificate in chain]


def _claim(state: Path) -> bytes:
    path = state / CLAIM_FILE
    if not path.exists():
        write_durably(path, os.urandom(32))
    return path.read_bytes()
