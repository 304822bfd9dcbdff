"""Asks the kubelet which pods the node's GPUs are allocated to."""

import re
from collections import defaultdict
from pathlib import Path

import grpc

from warpwatch_agent.kubernetes.owners import Pod
from warpwatch_proto.kubelet.pod_resources_pb2 import PodList
from warpwatch_proto.samples import Subject
from warpwatch_runtime.errors import UnavailableError

KUBELET_SOCKET = "var/lib/kubelet/pod-resources/kubelet.sock"
_TIMEOUT_S = 5
# NVIDIA's device plugin gives UUIDs, and GKE's gives device files. Each numbers the shares of a shared GPU.
_GPU_ID = re.compile(r"((?:GPU|MIG)-[^:]+|nvidia\d+(?:/gi\d+)?)(?:::\d+|/vgpu\d+)?")


def list_allocations(socket: Path) -> dict[str, set[Pod]]:
    """The pods that hold each GPU or MIG instance, by one of its `device_ids`."""
    try:
        with grpc.insecure_channel(f"unix:{socket}") as kubelet:
            call = kubelet.unary_unary("/v1.PodResourcesLister/List", bytes, PodList.FromString)
            answer: PodList = call(b"", timeout=_TIMEOUT_S)
    except grpc.RpcError as error:
        raise UnavailableError(f"The kubelet does not answer on {socket}.") from error
    holders = defaultdict(set)
    for pod in answer.pods:
        for id in (id for container in pod.containers for devices in container.devices for id in devices.ids):
            if gpu := _GPU_ID.fullmatch(id):
                holders[gpu[1]].add(Pod(pod.namespace, pod.name))
    return dict(holders)


def device_ids(gpu: Subject) -> tuple[str, str]:
    return gpu.uuid, f"{gpu.device}/gi{gpu.mig.rpartition('/')[2]}" if gpu.mig else gpu.device
