"""Finds the object that a person made to run a pod: its Deployment, StatefulSet, Job and so on."""

from typing import Any, NamedTuple
from urllib.parse import quote

from warpwatch_runtime.errors import NotFoundError
from warpwatch_runtime.kubernetes import KubernetesApi

# Another object makes these anew for each version or run, so that object gives the name. The search ends
# at any other kind, since what owns a Deployment may own several that do different work.
_GENERATED = {
    ("apps", "ReplicaSet"): "replicasets",
    ("batch", "Job"): "jobs",
    ("ray.io", "RayCluster"): "rayclusters",
}
# A LeaderWorkerSet gives each group a StatefulSet of its own, but labels all the pods alike.
_LEADER_WORKER_SET = "leaderworkerset.sigs.k8s.io/name"
_MOST_OWNERS = 4  # References can form a loop.


class Pod(NamedTuple):
    namespace: str
    name: str


def find_owner(api: KubernetesApi, pod: Pod) -> str:
    """The owner's name. A pod that has no owner gives its own."""

    def metadata(group_path: str, resource: str, name: str) -> Any:
        return api.metadata(
            f"{group_path}/namespaces/{quote(pod.namespace, '')}/{resource}/{quote(name, '')}"
        )

    found = metadata("/api/v1", "pods", pod.name)
    if group := found.get("labels", {}).get(_LEADER_WORKER_SET):
        return str(group)
    name: str = found.get("generateName", "").rstrip("-") or pod.name
    for _ in range(_MOST_OWNERS):
        owner = next((each for each in found.get("ownerReferences", ()) if each.get("controller")), None)
        if owner is None or owner["kind"] == "Node":  # A node owns its static pods.
            break
        name, version = owner["name"], owner["apiVersion"]
        if not (resource := _GENERATED.get((version.partition("/")[0], owner["kind"]))):
            break
        try:
            found = metadata(f"/apis/{quote(version)}", resource, name)
        except NotFoundError:  # It has been deleted, and its pods will follow.
            break
    return name
