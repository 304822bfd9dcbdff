"""The collector's own certificate authority."""

import fcntl
import hmac
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path
from urllib.parse import quote, unquote

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from warpwatch_collector.store.opening import embedded_folder
from warpwatch_collector.times import CLOCK_FLOOR, now, to_ms
from warpwatch_proto.join_token import SERVER_NAME, JoinToken
from warpwatch_runtime.durable import write_durably
from warpwatch_runtime.errors import WarpwatchError

# A Jetson with no clock battery starts in 1970, and must still be able to connect.
_VALID_FROM = datetime(1970, 1, 1, tzinfo=timezone.utc)
_CA_LIFE = timedelta(days=30 * 365)
_LEAF_LIFE = timedelta(days=10 * 365)
# A certificate that is issued while the clock is not set must still be valid once it has been.
_EXPIRY_WITHOUT_CLOCK = datetime(2060, 1, 1, tzinfo=timezone.utc)
_CA_NAME = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "warpwatch")])
_HOST_URI = "warpwatch:host/"


@dataclass(frozen=True)
class JoiningAgent:
    """The holder of a join token, who may enrol and nothing else."""

    token_id: str
    # This is not the certificate's own expiry, so that an expired token gets a message and not a TLS alert.
    expires_s: int
    created_ms: int | None = None  # The tokens of earlier releases do not say.


@dataclass(frozen=True)
class EnrolledAgent:
    """An enrolled host."""

    host: str
    enrolment_id: str
    expires: datetime


@dataclass(frozen=True)
class Standby:
    """Another collector with this CA. It may only relay HTTP connections."""


@dataclass(frozen=True)
class KeyPair:
    certificate: str
    key: str


class Authority:
    """The CA is created at first use, and is kept with its key as ca.pem in the data folder."""

    def __init__(self, data: Path) -> None:
        path = data / "ca.pem"
        check_ca_kept(data)
        data.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():
            create_ca(data)
        try:
            self._certificate = x509.load_pem_x509_certificate(text := path.read_bytes())
            key = serialization.load_pem_private_key(text, None)
            if not isinstance(key, ec.EllipticCurvePrivateKey):
                raise ValueError("not an elliptic-curve key")
        except ValueError as error:
            raise WarpwatchError(
                f"{path} is damaged. Restore it from a backup: every agent and token depends on it."
            ) from error
        self._key = key
        self.certificate = self._certificate.public_bytes(serialization.Encoding.PEM).decode()
        self.sha256 = self._certificate.fingerprint(hashes.SHA256()).hex()

    def secret(self, purpose: str) -> bytes:
        """A key for `purpose`. It derives from the CA's key, so only one file needs guarding."""
        return hmac.digest(_scalar(self._key), purpose.encode(), "sha256")

    def server(self) -> KeyPair:
        """The chain ends with the CA, which a joining agent picks out by its fingerprint."""
        pair = _pair(*self._issue("collector", ExtendedKeyUsageOID.SERVER_AUTH, x509.DNSName(SERVER_NAME)))
        return KeyPair(pair.certificate + self.certificate, pair.key)

    def issue_to_agent(self, agent: EnrolledAgent) -> KeyPair:
        uri = x509.UniformResourceIdentifier(_HOST_URI + quote(agent.host, safe=""))
        return _pair(
            *self._issue(f"host {agent.enrolment_id}", ExtendedKeyUsageOID.CLIENT_AUTH, uri, agent.expires)
        )

    def standby(self) -> KeyPair:
        return _pair(*self._issue("standby collector", ExtendedKeyUsageOID.CLIENT_AUTH))

    def issue_join_token(self, id: str, created: datetime, expires: datetime) -> JoinToken:
        name = f"join {id} {int(expires.timestamp())} {to_ms(created)}"
        certificate, key = self._issue(name, ExtendedKeyUsageOID.CLIENT_AUTH)
        fingerprint = bytes.fromhex(self.sha256)
        return JoinToken(fingerprint, _scalar(key), certificate.public_bytes(serialization.Encoding.DER))

    def _issue(
        self,
        name: str,
        usage: x509.ObjectIdentifier,
        alias: x509.GeneralName | None = None,
        expires: datetime | None = None,
    ) -> tuple[x509.Certificate, ec.EllipticCurvePrivateKey]:
        key = ec.generate_private_key(ec.SECP256R1())
        subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
        builder = _builder(subject, key, expires or now() + _LEAF_LIFE).add_extension(
            x509.ExtendedKeyUsage([usage]), critical=False
        )
        if alias:
            builder = builder.add_extension(x509.SubjectAlternativeName([alias]), critical=False)
        return builder.sign(self._key, hashes.SHA256()), key


def check_ca_kept(data: Path) -> None:
    """A new CA beside an old store would lock out every agent and token."""
    used = embedded_folder(data).exists() or (data / "captures").exists()
    if used and not (data / "ca.pem").exists():
        raise WarpwatchError(
            f"{data} belongs to a store, but its ca.pem is missing, and every agent and token depends on it. "
            f"Put it back from another collector, or from a backup with `unzip BACKUP ca.pem -d {data}`. "
            "If it is lost for good, run `warpwatch store repair --new-ca`, and join every host again."
        )


def create_ca(data: Path) -> None:
    with (data / "ca.lock").open("w") as lock:  # `warpwatch token` may be creating the CA too.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (data / "ca.pem").exists():
            write_durably(data / "ca.pem", _new_ca())


def certificate_holder(certificate_pem: bytes) -> JoiningAgent | EnrolledAgent | Standby:
    """The holder that a client certificate names. TLS has already checked that this CA issued it."""
    certificate = x509.load_pem_x509_certificate(certificate_pem)
    kind, id, *rest = str(certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)[0].value).split()
    if kind == "join":
        return JoiningAgent(id, *map(int, rest[:2]))
    if kind == "standby":
        return Standby()
    aliases = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    (uri,) = aliases.get_values_for_type(x509.UniformResourceIdentifier)
    return EnrolledAgent(unquote(uri.removeprefix(_HOST_URI)), id, certificate.not_valid_after_utc)


def _new_ca() -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    builder = _builder(_CA_NAME, key, now() + _CA_LIFE).add_extension(
        x509.BasicConstraints(True, 0), critical=True
    )
    pair = _pair(builder.sign(key, hashes.SHA256()), key)
    return (pair.certificate + pair.key).encode()


def _builder(subject: x509.Name, key: ec.EllipticCurvePrivateKey, until: datetime) -> x509.CertificateBuilder:
    until = until if now() >= CLOCK_FLOOR else _EXPIRY_WITHOUT_CLOCK
    return x509.CertificateBuilder(
        _CA_NAME, subject, key.public_key(), x509.random_serial_number(), _VALID_FROM, until
    )


def _pair(certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey) -> KeyPair:
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return KeyPair(certificate.public_bytes(pem).decode(), secret.decode())


def _scalar(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_numbers().private_value.to_bytes(32, "big")
