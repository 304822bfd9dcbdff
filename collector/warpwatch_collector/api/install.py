"""The one line that installs and enrols an agent, and the files that the line fetches."""

import hashlib
import hmac
import platform
import shlex
import socket
from pathlib import Path
from urllib.parse import urlsplit

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse
from pydantic import BaseModel
from starlette.datastructures import URL

from warpwatch_collector.api.access import Admin, audited
from warpwatch_collector.api.parts import TheAuthority, TheGrpcAddress, TheSettings, TheTokens
from warpwatch_collector.auth.authority import Authority
from warpwatch_collector.auth.tokens import MAX_NAME_CHARS, Tokens, checked_name
from warpwatch_collector.installer.files import FOLDER_NAME, SCRIPT_NAME, InstallFiles
from warpwatch_collector.settings import CollectorSettings
from warpwatch_proto import VERSION
from warpwatch_proto.api.fleet import InstallCommand, Token
from warpwatch_runtime.address import Address, addresses, is_loopback
from warpwatch_runtime.errors import NotFoundError

router = APIRouter(tags=["hosts"])

_ONLY_HERE = (
    "This line works only on the collector's own machine. For others, start the collector with "
    "--grpc 0.0.0.0:7470 --http 0.0.0.0:7480, or set public_grpc and public_url."
)


class InstallRequest(BaseModel, extra="forbid"):
    name: str | None = None  # of the line's join token


@router.post("/install-command", dependencies=[audited("install_command")])
def install_command(
    request: Request,
    settings: TheSettings,
    listener: TheGrpcAddress,
    authority: TheAuthority,
    tokens: TheTokens,
    caller: Admin,
    wanted: InstallRequest | None = None,
) -> InstallCommand:
    """A shell command to run on each new host. Any number of hosts can use its new join token."""
    name = checked_name(wanted.name) if wanted and wanted.name is not None else _usual_name(tokens, caller)
    offered = InstallFiles.of(settings.data)
    checksum = hashlib.sha256(offered.script()).hexdigest()
    url, grpc, warnings = _addresses(request.url, settings, listener)
    if not offered.has_source:
        warnings.append(
            f"The collector's probe is built for {platform.machine()}. For other hosts, such as Jetsons, put "
            f"warpwatch-{VERSION}.tar.gz (`python -m build --sdist`) in {settings.data / FOLDER_NAME}."
        )
    token, secret = tokens.create("agent", name)
    files = url + request.app.url_path_for("install_file", key=_key(authority), name=SCRIPT_NAME)
    steps = (
        f"u={shlex.quote(files.removesuffix(f'/{SCRIPT_NAME}'))} f=$(mktemp)",
        "trap 'rm -f \"$f\"' EXIT",
        f'(curl -fsS "$u/{SCRIPT_NAME}" || wget -qO- "$u/{SCRIPT_NAME}") >"$f"',
        f'echo "{checksum}  $f" | sha256sum -c --quiet',
        # echo is built into the shell, so the token never appears in the arguments of a process.
        f'echo {secret} | sh "$f" --files "$u" --collector {shlex.quote(grpc)} --token-file -',
    )
    return InstallCommand(f"({' && '.join(steps)})", token.expires, warnings, token.name)


@router.get("/install/{key}/{name}", include_in_schema=False)
def install_file(key: str, name: str, settings: TheSettings, authority: TheAuthority) -> Response:
    """The URL shows in process lists, so it holds no token, but a key that opens only these files."""
    if hmac.compare_digest(key.encode(errors="replace"), _key(authority).encode()):
        offered = InstallFiles.of(settings.data)
        content = offered.script() if name == SCRIPT_NAME else offered.files.get(name)
        if isinstance(content, Path):
            return FileResponse(content, media_type="application/octet-stream")
        if content:
            return Response(content, media_type="application/octet-stream")
    raise NotFoundError("The collector offers no such file. Ask it for a new install command.")


def _usual_name(tokens: Tokens, caller: Token) -> str:
    number = 1 + sum(token.name.startswith("install line ") for token in tokens.all())
    return f"install line {number} by {caller.name}"[:MAX_NAME_CHARS].rstrip()


def _key(authority: Authority) -> str:
    return authority.secret("install files").hex()[:32]


def _addresses(requested: URL, settings: CollectorSettings, listener: Address) -> tuple[str, str, list[str]]:
    """The URL and the gRPC address for another machine, and a warning if no other machine can reach them."""
    asked = requested.hostname or "localhost"
    outside = socket.gethostname() if is_loopback(asked) else asked
    web_host = outside if Address.parse(settings.http).everywhere else asked
    web = requested.replace(hostname=f"[{web_host}]" if ":" in web_host else web_host)
    url = (settings.public_url or f"{web.scheme}://{web.netloc}").rstrip("/")
    grpc_host = outside if listener.everywhere else listener.host
    grpc = settings.public_grpc or str(Address(grpc_host, listener.port))

    hosts = (Address.parse(addresses(grpc)[0]).host, urlsplit(url).hostname or "")
    return url, grpc, [_ONLY_HERE] if any(map(is_loopback, hosts)) else []
