"""Calls the Kubernetes API from inside a pod, as the pod's service account.

The agent stays in memory on every host, so it does not load the official client for a few requests.
"""

import json
import os
import ssl
from contextlib import closing
from http.client import HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any

from warpwatch_runtime.errors import InputError, NotFoundError, UnavailableError

ACCOUNT_FOLDER = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TIMEOUT_S = 10
_MAX_ANSWER_BYTES = 4 * 2**20  # etcd holds no object above 1.5 MiB
_METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"


class KubernetesApi:
    """Each method raises `NotFoundError` if there is no such object, and else `UnavailableError`."""

    def __init__(self, host: str, port: int, account: Path) -> None:
        self._host, self._port, self._account = host, port, account

    @classmethod
    def in_cluster(cls) -> "KubernetesApi | None":
        """None outside a pod, and in a pod that was given no token."""
        host = os.environ.get("KUBERNETES_SERVICE_HOST")
        if not host or not (ACCOUNT_FOLDER / "token").exists():
            return None
        return cls(host, int(os.environ.get("KUBERNETES_SERVICE_PORT", 443)), ACCOUNT_FOLDER)

    @classmethod
    def required(cls, setting: str) -> "KubernetesApi":
        if api := cls.in_cluster():
            return api
        raise InputError(f"{setting} works only in a Kubernetes pod that has a service account's token.")

    @property
    def namespace(self) -> str:
        return (self._account / "namespace").read_text().strip()

    def get(self, path: str) -> Any:
        return self._call("GET", path, {})

    def metadata(self, path: str) -> Any:
        """Without the object's spec, which in a pod may hold passwords."""
        return self._call("GET", path, {"Accept": _METADATA_ONLY})["metadata"]

    def create(self, path: str, body: object) -> Any:
        return self._call("POST", path, {"Content-Type": "application/json"}, json.dumps(body))

    def patch(self, path: str, body: object) -> Any:
        return self._call("PATCH", path, {"Content-Type": "application/merge-patch+json"}, json.dumps(body))

    def _call(self, method: str, path: str, headers: dict[str, str], body: str | None = None) -> Any:
        try:
            token = (self._account / "token").read_text().strip()  # The kubelet replaces it every hour.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.load_verify_locations(self._account / "ca.crt")
            with closing(HTTPSConnection(self._host, self._port, timeout=_TIMEOUT_S, context=context)) as api:
                api.request(method, path, body, {"Authorization": f"Bearer {token}", **headers})
                response = api.getresponse()
                text = response.read(_MAX_ANSWER_BYTES)
            is_json = response.headers.get_content_type() == "application/json"
            answer = json.loads(text) if is_json or response.status < 300 else {}
        except (OSError, HTTPException, ValueError) as error:
            raise UnavailableError(f"Cannot reach the Kubernetes API at {self._host}: {error}.") from error
        if response.status >= 300:
            message = (
                f"The Kubernetes API answered {response.status}: {answer.get('message', response.reason)}."
            )
            raise (NotFoundError if response.status == 404 else UnavailableError)(message)
        return answer
