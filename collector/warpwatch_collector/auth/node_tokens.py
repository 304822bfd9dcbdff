"""Checks with Kubernetes which node an agent runs on.

Clouds give a new machine the name of an old one. The new agent lacks the old one's claim to that name.
"""

from warpwatch_runtime.kubernetes import KubernetesApi

AUDIENCE = "warpwatch"  # A token for this audience is of no use against the API itself.
_NODE = "authentication.kubernetes.io/node-name"


class NodeTokens:
    def __init__(self, agent_account: str) -> None:
        self._api = KubernetesApi.required("collector.kubernetes")
        self._user = f"system:serviceaccount:{self._api.namespace}:{agent_account}"

    def proves(self, token: str, node: str) -> bool:
        """Whether the token was issued to a pod that has the agents' service account and is on that node."""
        review = {"spec": {"token": token, "audiences": [AUDIENCE]}}
        status = self._api.create("/apis/authentication.k8s.io/v1/tokenreviews", review)["status"]
        user = status["user"] if status.get("authenticated") else {}
        return bool(user.get("username") == self._user and user.get("extra", {}).get(_NODE) == [node])
