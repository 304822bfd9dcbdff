"""The `[collector]` table of the configuration, and the tables inside it."""

import ipaddress
import re
import socket
from dataclasses import dataclass, field, fields
from datetime import timedelta
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from warpwatch_analysis.telemetry.anomalies.thresholds import Thresholds
from warpwatch_analysis.telemetry.detectors import Kind, Severity
from warpwatch_proto.api.incidents import Incident
from warpwatch_runtime.address import Address, addresses
from warpwatch_runtime.durable import default_folder
from warpwatch_runtime.errors import InputError

MIB = 2**20
MAX_SECRET_CHARS = 4096
Format = Literal["webhook", "slack", "alertmanager"]


@dataclass(frozen=True)
class Retention:
    raw_days: int = 14
    minute_days: int = 90
    hour_days: int = 730

    def __post_init__(self) -> None:
        if not 1 <= self.raw_days <= self.minute_days <= self.hour_days <= 36_500:
            raise ValueError("the days must satisfy 1 <= raw_days <= minute_days <= hour_days <= 36500.")


@dataclass(frozen=True)
class CaptureSettings:
    max_at_once: int = 8  # across the fleet
    max_file_mib: int = 1024
    disk_budget_mib: int = 20_480
    file_days: int = 30
    history_days: int = 400  # captures, their diagnoses and the audit log
    analyses_at_once: int = 2
    analysis_seconds: int = 120
    analysis_memory_mib: int = 4096

    def __post_init__(self) -> None:
        for setting in fields(self):
            if not 1 <= getattr(self, setting.name) <= 10**9:
                raise ValueError(f"{setting.name} must be from 1 to a billion.")
        if not self.file_days <= self.history_days <= 36_500:
            raise ValueError("the days must satisfy file_days <= history_days <= 36500.")
        if self.analysis_seconds > 86_400:
            raise ValueError("analysis_seconds cannot be more than a day.")


@dataclass(frozen=True)
class IncidentSettings:
    pass_seconds: float = 10  # a large fleet's passes come less often, to spare the CPU
    # This is for the whole fleet, and a pair of captures counts as one. 0 turns them off.
    captures_per_hour: int = 12
    capture_seconds: float = 3
    keep_days: int = 90  # once resolved
    keep_most: int = 5000

    def __post_init__(self) -> None:
        limits = {
            "pass_seconds": (0.1, 60),
            "captures_per_hour": (0, 10_000),
            "capture_seconds": (0.1, 60),
            "keep_days": (1, 36_500),
            "keep_most": (100, 1_000_000),
        }
        for name, (least, most) in limits.items():
            if not least <= getattr(self, name) <= most:
                raise ValueError(f"{name} must be from {least} to {most}.")


@dataclass(frozen=True)
class Prices:
    """What waste costs. The price of energy is added to that of the GPU's time."""

    currency: str = "USD"
    gpu_hour: float | None = None
    # The price of a GPU-hour, by a part of the model's name.
    models: dict[str, float] = field(default_factory=dict)
    kwh: float | None = None

    def __post_init__(self) -> None:
        if any(price < 0 for price in (self.gpu_hour or 0, self.kwh or 0, *self.models.values())):
            raise ValueError("a price cannot be negative.")

    def of_gpu_hour(self, model: str) -> float | None:
        """The longest match wins: "A10" prices an A100 too, unless "A100" is listed."""
        parts = [part for part in self.models if part.lower() in model.lower()]
        return self.models[max(parts, key=len)] if parts else self.gpu_hour


@dataclass(frozen=True)
class Receiver:
    """A webhook's URL is often its password, so no message may quote it."""

    url: str = field(repr=False)
    format: Format = "webhook"
    token: str | None = field(default=None, repr=False)  # sent as a bearer token
    # An incident must pass all of these. One that is left empty passes all.
    kinds: tuple[Kind, ...] = ()
    severity: Severity = "warning"  # the least
    labels: dict[str, str] = field(default_factory=dict)
    namespaces: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not _is_web_address(self.url):
            raise ValueError("url must be like https://example.com/hook, with no spaces.")
        if self.token and not _is_one_word(self.token):
            raise ValueError("token holds a space, a line break or another stray character.")

    def wants(self, incident: Incident) -> bool:
        return (
            (not self.kinds or incident.kind in self.kinds)
            and self.severity in ("warning", incident.severity)
            and all(value in incident.labels.get(name, ()) for name, value in self.labels.items())
            and (not self.namespaces or not set(self.namespaces).isdisjoint(incident.namespaces))
        )


@dataclass(frozen=True)
class OidcSettings:
    """Single sign-on. `issuer` and `client_id` are needed, but variables may add them to a file's table."""

    issuer: str = ""
    client_id: str = ""
    client_secret: str = field(default="", repr=False)
    client_secret_file: Path | None = None
    ca_file: Path | None = None  # trusted for the provider, besides the system's CAs
    scopes: tuple[str, ...] = ("openid", "profile", "email")
    groups_claim: str = "groups"
    # The groups that have each role.
    admins: tuple[str, ...] = ()
    operators: tuple[str, ...] = ()
    viewers: tuple[str, ...] = ()
    session_hours: float = 8

    def __post_init__(self) -> None:
        if self.issuer and (not is_private_channel(self.issuer) or re.search(r"[?#]|//[^/]*@", self.issuer)):
            raise ValueError("issuer must be like https://login.example.com. Only loopback may use http.")
        if "/.well-known/" in self.issuer:
            raise ValueError("issuer must end before /.well-known/.")
        if self.client_secret and self.client_secret_file:
            raise ValueError("give client_secret or client_secret_file, but not both.")
        if self.client_id and not _is_one_word(self.client_id):
            raise ValueError("client_id holds a space, a line break or another stray character.")
        for name in (self.groups_claim, *self.admins, *self.operators, *self.viewers):
            if not name or name != name.strip():
                raise ValueError(f"the name {name!r} is empty, or starts or ends with a space.")
        if not 0.01 <= self.session_hours <= 336:
            raise ValueError("session_hours must be from 0.01 to 336, which is 14 days.")

    @property
    def session_life(self) -> timedelta:
        return timedelta(hours=self.session_hours)

    def secret(self) -> str:
        """Empty for a public client, which has none."""
        if not (path := self.client_secret_file):
            return self.client_secret.strip()
        where = f"collector.oidc.client_secret_file, {path}"
        try:
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                secret = file.read(MAX_SECRET_CHARS + 1).strip()
        except OSError as error:
            raise InputError(f"Cannot read {where}: {error.strerror}.") from error
        if not (0 < len(secret) <= MAX_SECRET_CHARS and secret.isascii() and secret.isprintable()):
            raise InputError(f"{where}, must hold only the secret, on one line, in ASCII or UTF-8.")
        return secret


def is_private_channel(url: str) -> bool:
    """Whether nobody on the network can read or change what is sent to `url`."""
    if not _is_web_address(url):
        return False
    parts = urlsplit(url)
    try:
        return parts.scheme == "https" or ipaddress.ip_address(parts.hostname or "").is_loopback
    except ValueError:
        return parts.hostname == "localhost"


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return (
            parts.scheme in ("http", "https")
            and bool(parts.hostname)
            and parts.port != 0
            and _is_one_word(url)
        )
    except ValueError:
        return False


def _is_one_word(text: str) -> bool:
    return text.isascii() and text.isprintable() and " " not in text


@dataclass(frozen=True)
class KubernetesSettings:
    """The names of objects in the collector's namespace. The Helm chart sets them."""

    join_secret: str = ""
    metrics_secret: str = ""
    ca_secret: str = ""
    agent_account: str = ""

    def __post_init__(self) -> None:
        for key, name in vars(self).items():
            if not re.fullmatch(r"[a-z0-9.-]{0,253}", name):
                raise ValueError(f"{key} must be a Kubernetes name: small letters, digits, dots and hyphens.")


@dataclass(frozen=True)
class CollectorSettings:
    data: Path = field(default_factory=lambda: default_folder("collector"))
    grpc: str = "127.0.0.1:7470"
    http: str = "127.0.0.1:7480"
    # Where agents and browsers reach the collector, if that differs from `grpc` and `http`.
    public_grpc: str | None = None
    public_url: str | None = None
    tls_certificate: Path | None = None  # for HTTP
    tls_key: Path | None = None
    certificate_days: float = 365  # The life of a host's certificate.
    clickhouse: str | None = field(default=None, repr=False)
    peer_grpc: str | None = None  # Where other collectors reach this one's gRPC port.
    lease_s: float = 15  # How long the others wait for a silent leader.
    keeper: str | None = None  # HOST:PORT,… of a cluster's Keeper, if not as the server names it.
    retire_days: float = 3  # A host that has been gone for this long is no longer listed.
    store_memory_mib: int = 4096
    retention: Retention = field(default_factory=Retention)
    captures: CaptureSettings = field(default_factory=CaptureSettings)
    detectors: Thresholds = field(default_factory=Thresholds)
    incidents: IncidentSettings = field(default_factory=IncidentSettings)
    prices: Prices = field(default_factory=Prices)
    receivers: dict[str, Receiver] = field(default_factory=dict)
    oidc: OidcSettings | None = None
    kubernetes: KubernetesSettings = field(default_factory=KubernetesSettings)

    @property
    def shared(self) -> bool:
        """Whether other collectors may use the same store."""
        return bool(self.clickhouse)

    def dashboard_url(self) -> str:
        """The address for links in alerts, with no slash at the end."""
        address = Address.parse(self.http)
        if address.everywhere:
            address = address._replace(host=socket.gethostname())
        return (self.public_url or f"{'https' if self.tls_certificate else 'http'}://{address}").rstrip("/")

    def __post_init__(self) -> None:
        Address.parse(self.grpc)
        Address.parse(self.http)
        if self.public_grpc:
            addresses(self.public_grpc)
        if self.peer_grpc:
            Address.parse(self.peer_grpc)
        if self.keeper:
            addresses(self.keeper)
        if not 1 <= self.retire_days <= 36_500:
            raise ValueError("retire_days must be from 1 to 36500.")
        if not 3 <= self.lease_s <= 3600:
            raise ValueError("lease_s must be from 3 to 3600.")
        if self.public_url and not re.fullmatch(r"https?://[\w.:\[\]-]+/?", self.public_url):
            raise ValueError("public_url must be like https://gpus.example.com, with no path.")
        if self.tls_key and not self.tls_certificate:
            raise ValueError("tls_key needs tls_certificate.")
        if not 0 < self.certificate_days <= 3650:
            raise ValueError("certificate_days must be above 0, and at most 3650.")
        if self.store_memory_mib < 1024:
            raise ValueError("store_memory_mib must be 1024 or more.")
