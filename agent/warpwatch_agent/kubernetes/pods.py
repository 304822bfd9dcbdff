"""Remembers the owners of this node's pods, and the GPUs that the pods hold.

A thread of its own asks the API and the kubelet, so that neither can delay a sample for long.
"""

import os
import threading
import time
from functools import cache
from pathlib import Path

from warpwatch_agent.kubernetes.allocations import KUBELET_SOCKET, device_ids, list_allocations
from warpwatch_agent.kubernetes.owners import Pod, find_owner
from warpwatch_agent.sources.sensor import Timer
from warpwatch_agent.sources.source import Reading
from warpwatch_proto.samples import Subject
from warpwatch_runtime.errors import NotFoundError, UnavailableError
from warpwatch_runtime.kubernetes import KubernetesApi
from warpwatch_runtime.pod_names import guess_owner

_KUBELET_PERIOD_S = 10
_FIRST_WAIT_S = 0.3  # for a new pod's owner. After that, a guess stands in until the API has answered.
_API_RETRY_S = 60  # A thousand agents must not add to an API server's trouble.
_FORGET_S = 900  # A pod that still has a process is asked about more often than this.


class Pods:
    """It is also a source, which gives problems and no samples."""

    name = "kubernetes"

    def __init__(self, api: KubernetesApi | None, kubelet: Path) -> None:
        self.revision = 0  # It grows with each owner that is learnt, which may outdate a guess.
        self._api, self._kubelet, self._timer = api, kubelet, Timer(_KUBELET_PERIOD_S)
        self._holders: dict[str, set[Pod]] = {}
        self._lock = threading.Condition()  # It guards the four below.
        self._asked_s: dict[Pod, float] = {}
        self._owners: dict[Pod, str] = {}
        self._refreshing = self._refresh_again = False
        self._retry_s = 0.0
        self._kubelet_problem = self._api_problem = ""

    @property
    def on_a_node(self) -> bool:
        """The socket's folder outlasts the kubelet, which may start after the agent."""
        return bool(self._api) or os.path.isdir(self._kubelet.parent)

    def workload(self, pod: Pod) -> str:
        with self._lock:
            if self._api:
                is_new, self._asked_s[pod] = pod not in self._asked_s, time.monotonic()
                if is_new and not self._api_problem:
                    self._start_refresh()
                    self._lock.wait_for(lambda: pod in self._owners, _FIRST_WAIT_S)
            return f"{pod.namespace}/{self._owners.get(pod) or guess_owner(pod.name)}"

    def holder(self, gpu: Subject) -> str:
        """The workload that the GPU is allocated to. Of several that share it, the first by name."""
        pods = [pod for id in device_ids(gpu) for pod in self._holders.get(id, ())]
        return min(map(self.workload, pods), default="")

    def read(self, time_ms: int) -> Reading:
        if self._timer.due(time.monotonic()):
            with self._lock:
                self._start_refresh()
        return Reading(
            problems=[problem for problem in (self._kubelet_problem, self._api_problem) if problem]
        )

    def close(self) -> None:
        """The thread ends by itself."""

    def _start_refresh(self) -> None:
        self._refresh_again = True
        if not self._refreshing:
            self._refreshing = True
            threading.Thread(target=self._refresh, name="kubernetes", daemon=True).start()

    def _refresh(self) -> None:
        while True:
            with self._lock:
                self._refreshing, self._refresh_again = self._refresh_again, False
                if not self._refreshing:
                    return
            try:
                self._find_owners()  # first, since `workload` may be waiting
                self._list_holders()
            except Exception as error:  # If this thread died, no other would be started.
                self._note_api_failure(repr(error))

    def _list_holders(self) -> None:
        try:
            holders = list_allocations(self._kubelet) if os.access(self._kubelet, os.W_OK) else {}
            self._kubelet_problem = ""
        except UnavailableError as error:
            holders, self._kubelet_problem = {}, f"A GPU with no process is counted as free. {error}"
        if self._api:  # The owners come first, so that a GPU is not named by a guess for a moment.
            with self._lock:
                self._asked_s |= {pod: time.monotonic() for pods in holders.values() for pod in pods}
            self._find_owners()
        self._holders = holders

    def _find_owners(self) -> None:
        now_s = time.monotonic()
        if not self._api or now_s < self._retry_s:
            return
        with self._lock:
            self._asked_s = {pod: at_s for pod, at_s in self._asked_s.items() if now_s - at_s < _FORGET_S}
            self._owners = {pod: owner for pod, owner in self._owners.items() if pod in self._asked_s}
            unknown = self._asked_s.keys() - self._owners.keys()
        for pod in unknown:
            try:
                owner = find_owner(self._api, pod)
            except NotFoundError:  # It has been deleted, and its processes are about to end.
                owner = guess_owner(pod.name)
            except UnavailableError as error:
                self._note_api_failure(str(error))
                return
            with self._lock:
                self._owners[pod] = owner
                self.revision += 1
                self._lock.notify_all()
        self._api_problem = ""

    def _note_api_failure(self, cause: str) -> None:
        self._api_problem = f"The workloads of new pods are guessed from the pods' names. {cause}"
        self._retry_s = time.monotonic() + _API_RETRY_S


@cache
def node_pods(root: Path) -> Pods:
    """Samples and captures must name a pod alike, so they share one."""
    return Pods(KubernetesApi.in_cluster(), root / KUBELET_SOCKET)
