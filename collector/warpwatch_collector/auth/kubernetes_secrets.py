"""Fills Kubernetes Secrets with tokens and the CA, so that nobody has to copy them.

The chart creates each Secret empty, and lets the collector read and patch only those.
"""

import base64
from datetime import timedelta
from pathlib import Path
from typing import Any

from warpwatch_collector.auth.authority import Authority
from warpwatch_collector.auth.tokens import BadTokenError, Role, Tokens
from warpwatch_collector.settings import KubernetesSettings
from warpwatch_collector.times import now
from warpwatch_runtime.durable import write_durably
from warpwatch_runtime.errors import InputError
from warpwatch_runtime.kubernetes import KubernetesApi

# A token is replaced when half of this is left. Its readers have two weeks to notice.
_TOKEN_LIFE = timedelta(days=30)


class Secret:
    def __init__(self, name: str) -> None:
        self._api = KubernetesApi.required("collector.kubernetes")
        self._path = f"/api/v1/namespaces/{self._api.namespace}/secrets/{name}"
        self._version = ""

    def read(self) -> dict[str, bytes]:
        secret: dict[str, Any] = self._api.get(self._path)
        self._version = secret["metadata"]["resourceVersion"]
        return {key: base64.b64decode(value) for key, value in secret.get("data", {}).items()}

    def write(self, values: dict[str, str]) -> None:
        """It fails if another collector has written since `read`."""
        self._api.patch(self._path, {"metadata": {"resourceVersion": self._version}, "stringData": values})


class TokenSecret:
    """Keeps a valid token in a Secret. Revoking that token replaces it."""

    def __init__(self, name: str, role: Role, tokens: Tokens) -> None:
        self.name, self._secret, self._role, self._tokens = name, Secret(name), role, tokens
        self._unwritten: dict[str, str] = {}  # kept, so that each failed write does not add a token

    @classmethod
    def named_in(cls, settings: KubernetesSettings, tokens: Tokens) -> "list[TokenSecret]":
        names: dict[Role, str] = {"agent": settings.join_secret, "viewer": settings.metrics_secret}
        return [cls(name, role, tokens) for role, name in names.items() if name]

    def refill(self) -> None:
        if self._lasts(self._secret.read().get("id", b"").decode(errors="replace")):
            return
        if not self._lasts(self._unwritten.get("id", "")):
            token, text = self._tokens.create(self._role, f"Secret {self.name}", _TOKEN_LIFE)
            self._unwritten = {"id": token.id, "token": text}
        self._secret.write(self._unwritten)
        self._unwritten = {}

    def _lasts(self, id: str) -> bool:
        token = next((token for token in self._tokens.all() if token.id == id), None)
        if token is None or token.expires is None or token.expires - now() < _TOKEN_LIFE / 2:
            return False
        try:
            self._tokens.check(token.id, token.expires)
        except BadTokenError:
            return False
        return True


def share_ca(name: str, data: Path) -> None:
    """The first collector to start puts its CA in the Secret, and the others take it from there."""
    secret, path = Secret(name), data / "ca.pem"
    if not (shared := secret.read().get("ca.pem")):
        Authority(data)
        secret.write({"ca.pem": path.read_text()})
    elif not path.exists():
        write_durably(path, shared)
    elif path.read_bytes() != shared:
        raise InputError(
            f"{path} differs from the CA in the Secret {name}, but the collectors need one CA. "
            "Delete this collector's volume. Or, if its CA is the one that agents use, empty the Secret."
        )
