"""The chart, the naming of workloads and the collector's Secrets, against a real control plane."""

import asyncio
import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import httpx
import pytest

from tests.support.control_plane import CHART, GPU_NODE, ControlPlane, custom_resource, resource
from tests.support.fake_tree import add_process, samples_of, write_tree
from tests.support.paths import ROOT
from tests.support.quick_collector import QuickCollector
from tests.support.waiting import until
from warpwatch import settings
from warpwatch_agent.capture.policy import read_policy
from warpwatch_agent.enrolment import enrol
from warpwatch_agent.kubernetes.allocations import KUBELET_SOCKET
from warpwatch_agent.kubernetes.owners import Pod, find_owner
from warpwatch_agent.kubernetes.pods import node_pods
from warpwatch_agent.settings import AgentSettings
from warpwatch_agent.sources.nvml.source import NvmlSource
from warpwatch_collector.auth.authority import Authority
from warpwatch_collector.auth.kubernetes_secrets import share_ca
from warpwatch_collector.settings import CollectorSettings, KubernetesSettings
from warpwatch_proto import VERSION
from warpwatch_proto.catalog import GPU
from warpwatch_proto.join_token import JoinToken
from warpwatch_proto.kubelet import pod_resources_pb2 as kubelet
from warpwatch_proto.samples import Subject
from warpwatch_runtime import kubernetes
from warpwatch_runtime.errors import InputError, WarpwatchError
from warpwatch_runtime.pod_names import guess_owner

pytest_plugins = ["tests.support.nvml_rig"]

CLIENT = "nvidia.com/gpu.deploy.client"
CONTAINERS = {"containers": [{"name": "main", "image": "none"}]}
EVERYTHING = {
    "image": {"registry": "registry.example.com/ml", "pullSecrets": ["pull"]},
    "policy": 'version = 1\ntools = ["watch"]\nworkloads = ["ml/*"]',
    "agent": {
        "labels": {"site": "a b"},
        "mig": True,
        "waitForToolkit": True,
        "config": "[agent]\nbatch_s = 5",
    },
    "collector": {"replicas": 2, "config": "[collector.retention]\nraw_days = 3"},
    "clickhouse": {"urlSecret": "database"},
    "ingress": {"enabled": True, "host": "gpus.example.com", "tlsSecret": "tls"},
    "serviceMonitor": {"enabled": True},
    "grafanaDashboards": {"enabled": True},
}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    """It has the chart with its defaults as `warpwatch`, and with everything as `full`."""
    with ControlPlane(tmp_path_factory.mktemp("plane")) as plane:
        plane.create(
            resource("v1", "Node", "gpu-1", labels=GPU_NODE),
            resource("v1", "Node", "cpu-1"),
            resource("node.k8s.io/v1", "RuntimeClass", "nvidia") | {"handler": "nvidia"},
            custom_resource("monitoring.coreos.com", "ServiceMonitor"),
            custom_resource("ray.io", "RayCluster"),
        )
        plane.kubectl("taint", "nodes", "--all", "node.kubernetes.io/not-ready-")
        plane.install("warpwatch")
        plane.install("full", EVERYTHING)
        yield plane


@pytest.fixture
def as_account(plane, monkeypatch):
    """Puts this process in a pod of that service account."""

    def enter(account, namespace="warpwatch"):
        monkeypatch.setattr(kubernetes, "ACCOUNT_FOLDER", plane.account_folder(namespace, account))
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", plane.host)
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(plane.port))
        return kubernetes.KubernetesApi.in_cluster()

    return enter


def pods_of(plane, release, component):
    pods = plane.get("pods", "-n", release, "-l", f"app.kubernetes.io/name=warpwatch-{component}")
    return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]


def the_pod(plane, release, component):
    (pod,) = until(lambda: pods_of(plane, release, component), f"the {component}'s pod")
    return pod


def schedule(plane, pod, node):
    name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
    plane.create(resource("v1", "Binding", name, namespace=namespace) | {"target": {"name": node}})
    return name


def secret(plane, namespace, name):
    data = plane.get("secret", name, "-n", namespace).get("data", {})
    return {key: base64.b64decode(value).decode() for key, value in data.items()}


def settings_in(pod, kind, section, text, tmp_path, monkeypatch):
    for variable in pod["spec"]["containers"][0]["env"]:
        monkeypatch.setenv(
            variable["name"], variable.get("value", "given" if "valueFrom" in variable else "")
        )
    monkeypatch.setenv("WARPWATCH_PEER_GRPC", "peer:7470")
    return settings.load(kind, section, write_tree(tmp_path, {"config": text}) / "config")


class TestTheChart:
    def test_the_defaults_give_the_gpu_node_an_agent_with_the_units_rights(self, plane, tmp_path):
        spec = the_pod(plane, "warpwatch", "agent")["spec"]
        assert "gpu-1" in json.dumps(spec["affinity"]) and spec["runtimeClassName"] == "nvidia"
        assert spec["nodeSelector"] == GPU_NODE
        unit = (ROOT / "deploy/warpwatch-agent.service").read_text()
        granted = re.search(r"(?m)^CapabilityBoundingSet=(.*)", unit)[1].replace("CAP_", "").split()
        assert spec["containers"][0]["securityContext"]["capabilities"]["add"] == granted
        assert spec["containers"][0]["image"] == f"localhost/warpwatch-agent:{VERSION}"
        files = plane.get("configmap", "warpwatch-agent", "-n", "warpwatch")["data"]
        assert "watch" in read_policy(write_tree(tmp_path, files) / "policy.toml").tools

    def test_the_collector_fits_the_strictest_pod_security(self, plane):
        the_pod(plane, "warpwatch", "collector")
        label = "pod-security.kubernetes.io/enforce=restricted"
        warnings = plane.run("kubectl", "label", "--dry-run=server", "namespace", "warpwatch", label).stderr
        assert "warpwatch-agent" in warnings and "collector" not in warnings

    def test_the_values_reach_the_agent(self, plane, tmp_path, monkeypatch):
        pod, files = (
            the_pod(plane, "full", "agent"),
            plane.get("configmap", "full-warpwatch-agent", "-n", "full"),
        )
        chosen = settings_in(
            pod, AgentSettings, "agent", files["data"]["warpwatch.toml"], tmp_path, monkeypatch
        )
        assert (chosen.collector, chosen.labels, chosen.batch_s) == (
            "full-warpwatch:7470",
            {"site": "a b"},
            5,
        )
        assert files["data"]["policy.toml"] == EVERYTHING["policy"]
        (container,) = pod["spec"]["containers"]
        assert {"name": "NVIDIA_MIG_MONITOR_DEVICES", "value": "all"} in container["env"]
        assert "SYS_ADMIN" in container["securityContext"]["capabilities"]["add"]

    def test_the_values_reach_the_collector_and_its_neighbours(self, plane, tmp_path, monkeypatch):
        pod, files = the_pod(plane, "full", "collector"), secret(plane, "full", "full-warpwatch-collector")
        chosen = settings_in(
            pod, CollectorSettings, "collector", files["warpwatch.toml"], tmp_path, monkeypatch
        )
        assert chosen.shared and (chosen.public_url, chosen.retention.raw_days) == (
            "https://gpus.example.com",
            3,
        )
        (monitor,) = plane.get("servicemonitors", "-n", "full")
        assert (
            monitor["spec"]["endpoints"][0]["authorization"]["credentials"]["name"]
            == chosen.kubernetes.metrics_secret
        )
        labels = ",".join(
            f"{key}={value}" for key, value in monitor["spec"]["selector"]["matchLabels"].items()
        )
        (service,), (ingress,) = (
            plane.get("services", "-n", "full", "-l", labels),
            plane.get("ingress", "-n", "full"),
        )
        assert (
            ingress["spec"]["rules"][0]["http"]["paths"][0]["backend"]["service"]["name"]
            == service["metadata"]["name"]
        )
        (grafana,) = plane.get("configmaps", "-n", "full", "-l", "grafana_dashboard=1")
        assert sorted(grafana["data"].values()) == sorted(
            path.read_text() for path in CHART.glob("dashboards/*")
        )

    @pytest.mark.parametrize(
        ("values", "complaint"),
        [
            ({"collector": {"replicas": 2}}, "need a ClickHouse server"),
            ({"collector": {"enabled": False}}, "agent.joinSecret"),
            ({"ingress": {"enabled": True}}, "ingress.host"),
            ({"agent": {"gpuAcess": "nri"}}, "gpuAcess"),
            ({"collector": {"publicUrl": "gpus.example.com"}}, "publicUrl"),
            ({"policy": "policy.toml"}, "--set-file"),
        ],
    )
    def test_values_that_cannot_work_are_refused(self, plane, values, complaint):
        done = plane.run("helm", "template", CHART, "--values", "-", input=json.dumps(values), check=False)
        assert done.returncode and complaint in done.stderr

    def test_an_older_operator_and_nri_are_noticed_and_the_label_still_stops_the_agent(self, plane):
        plane.create(resource("v1", "Node", "old-1", labels={"pool": "old"}))
        plane.kubectl("taint", "node", "old-1", "node.kubernetes.io/not-ready-")
        agent = {
            "nodeSelector": {"pool": "old", "nvidia.com/gpu.present": None},
            "runtimeClassName": "absent",
        }
        agent |= {"collector": "gpus.example.com:7470", "joinSecret": "join"}
        notes = plane.install("old", {"agent": agent, "collector": {"enabled": False}}).stdout
        assert "will block its driver upgrades" in notes and "NRI" in notes
        plane.run("helm", "upgrade", "old", CHART, "--namespace", "old", "--reuse-values")
        pod = the_pod(plane, "old", "agent")
        assert "runtimeClassName" not in pod["spec"] and CLIENT not in pod["spec"]["nodeSelector"]
        assert (
            pod["metadata"]["annotations"]["nvidia.cdi.k8s.io/container.agent"]
            == "management.nvidia.com/gpu=all"
        )
        schedule(plane, pod, "old-1")
        plane.kubectl("label", "node", "old-1", f"{CLIENT}=paused-for-driver-upgrade")
        until(lambda: not pods_of(plane, "old", "agent"), "the agent to leave")


def controller(kind, name, replicas=2, labels=None, **metadata):
    template = {"metadata": {"labels": {"app": name, **(labels or {})}}, "spec": CONTAINERS}
    spec = {"replicas": replicas, "selector": {"matchLabels": {"app": name}}, "template": template}
    if kind == "StatefulSet":
        spec["podManagementPolicy"] = "Parallel"
    return resource("apps/v1", kind, name, spec, **metadata)


def job(**spec):
    return {"parallelism": 2, "template": {"spec": CONTAINERS | {"restartPolicy": "Never"}}, **spec}


def owned_by(api_version, kind, name, uid="0"):
    """The garbage collector leaves an object alone if its owner's kind is not installed."""
    return {
        "ownerReferences": [
            {"apiVersion": api_version, "kind": kind, "name": name, "uid": uid, "controller": True}
        ]
    }


def pod(name, **metadata):
    return resource("v1", "Pod", name, CONTAINERS, **metadata)


LONG_NAMES = [("model-" * 11)[: length - 2] + "ai" for length in (46, 47, 52, 57, 60)]


@pytest.fixture(scope="module")
def owners(plane):
    """The names of the pods in the namespace `default`, by the name of what a person made."""
    kubeflow = owned_by("kubeflow.org/v1", "PyTorchJob", "bert")
    leader = {"leaderworkerset.sigs.k8s.io/name": "vllm"}
    ray = plane.create(
        resource("ray.io/v1", "RayCluster", "chat-x7k2p", **owned_by("ray.io/v1", "RayService", "chat"))
    )
    in_ray = owned_by("ray.io/v1", "RayCluster", "chat-x7k2p", ray["metadata"]["uid"])
    plane.create(
        *(controller("Deployment", name) for name in ("triton", *LONG_NAMES)),
        controller("Deployment", "decode", **owned_by("example.com/v1", "Graph", "serving")),
        controller("StatefulSet", "llama-3"),
        controller("StatefulSet", "celery-worker"),
        controller("StatefulSet", "vllm", 1, leader),
        controller("StatefulSet", "vllm-0", 2, leader),
        resource("batch/v1", "Job", "etl-2", job()),
        resource("batch/v1", "Job", "sweep", job(completions=2, completionMode="Indexed")),
        resource(
            "batch/v1", "Job", "gpt-node-0", job(), **owned_by("jobset.x-k8s.io/v1alpha2", "JobSet", "gpt")
        ),
        resource(
            "batch/v1", "CronJob", "nightly", {"schedule": "0 0 29 2 *", "jobTemplate": {"spec": job()}}
        ),
        *(pod(name, **kubeflow) for name in ("bert-master-0", "bert-worker-0")),
        *(pod(name, **in_ray) for name in ("chat-x7k2p-head-b4f9z", "chat-x7k2p-gpu-group-worker-m2m2m")),
        pod("debug-7"),
    )
    plane.kubectl("create", "job", "by-hand", "--from=cronjob/nightly")
    counts = dict.fromkeys(("triton", *LONG_NAMES, "decode", "llama-3", "celery-worker", "etl-2", "sweep"), 2)
    counts |= {"gpt": 2, "nightly": 2, "bert": 2, "chat": 2, "vllm": 3, "debug-7": 1}
    until(lambda: len(plane.get("pods")) == sum(counts.values()), "the controllers' pods")
    return counts


class TestWorkloads:
    def test_the_pods_of_every_controller_are_named_by_their_owner(self, plane, owners, as_account):
        api = as_account("warpwatch-agent")
        found = [find_owner(api, Pod("default", each["metadata"]["name"])) for each in plane.get("pods")]
        assert {name: found.count(name) for name in found} == owners

    def test_without_the_api_a_deployments_replicas_still_share_a_name(self, plane, owners):
        for name in ("triton", *LONG_NAMES):
            pods = plane.get("pods", "-l", f"app={name}")
            assert {guess_owner(each["metadata"]["name"]) for each in pods} == {name[:58]}

    @pytest.mark.parametrize(
        ("scope", "config", "keys"),
        [
            (
                "cri-containerd",
                "run/containerd/io.containerd.runtime.v2.task/k8s.io/{}/config.json",
                ("io.kubernetes.cri.sandbox-namespace", "io.kubernetes.cri.sandbox-name"),
            ),
            (
                "crio",
                "run/containers/storage/overlay-containers/{}/userdata/config.json",
                ("io.kubernetes.pod.namespace", "io.kubernetes.pod.name"),
            ),
        ],
    )
    def test_a_process_names_its_gpu(self, owners, as_account, make_rig, scope, config, keys):
        as_account("warpwatch-agent")
        rig, id = make_rig(), "4f" * 32
        notes = dict(zip(keys, ("default", "bert-worker-0"), strict=True))
        write_tree(rig.root, {config.format(id): json.dumps({"annotations": notes})})
        add_process(rig.root, 40, cgroup=f"/../../kubepods-besteffort.slice/{scope}-{id}.scope")
        rig.gpu.answers["ComputeRunningProcesses()"] = [{"pid": 40, "usedGpuMemory": 2**30}]
        rig.at(0)
        until(lambda: node_pods(rig.root).revision, "the owner")
        assert samples_of(rig.at(10), GPU)[0].subject.workload == "default/bert"

    def test_an_agent_without_rights_guesses_and_says_so(self, owners, as_account, tmp_path):
        as_account("default")
        pods = node_pods(tmp_path)
        assert pods.workload(Pod("default", "bert-worker-0")) == "default/bert-worker"
        (problem,) = until(lambda: pods.read(0).problems)
        assert "guessed" in problem and 'cannot get resource "pods"' in problem

    def test_a_gpu_with_no_process_belongs_to_its_pod(self, owners, as_account, make_rig, monkeypatch):
        as_account("warpwatch-agent")
        rig = make_rig(gpus=4)
        held = {"bert-master-0": "GPU-00000000", "vllm-0-1": "GPU-00000001::3", "debug-7": "nvidia7/vgpu1"}
        for index, gpu in enumerate(rig.nvml.gpus):
            gpu.answers |= {"ComputeRunningProcesses()": [], "MinorNumber()": 5 + index}
        listing = kubelet.PodList()
        for name, id in held.items():
            listing.pods.add(namespace="default", name=name).containers.add().devices.add(ids=[id, "mlx5_0"])
        answer = {"List": grpc.unary_unary_rpc_method_handler(lambda *_: listing.SerializeToString())}
        server = grpc.server(
            ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("v1.PodResourcesLister", answer)]
        )
        (rig.root / KUBELET_SOCKET).parent.mkdir(parents=True)
        monkeypatch.chdir(rig.root)  # A socket's path may have only 107 bytes.
        server.add_insecure_port(f"unix:{KUBELET_SOCKET}")
        server.start()
        rig.source = NvmlSource(rig.source.wait_s, Path(), lambda: rig.nvml.second)
        monkeypatch.setattr("warpwatch_agent.kubernetes.pods._KUBELET_PERIOD_S", 0.1)
        pods = node_pods(Path())
        pods.read(0)
        until(lambda: pods.holder(Subject(uuid="GPU-00000000")), "the kubelet's list")
        workloads = [sample.subject.workload for sample in samples_of(rig.at(0), GPU)]
        assert workloads == ["default/bert", "default/vllm", "default/debug-7", ""]

        server.stop(None).wait()
        Path(KUBELET_SOCKET).touch()
        assert "counted as free" in until(lambda: pods.read(0).problems)[0]
        assert {sample.subject.workload for sample in samples_of(rig.at(10), GPU)} == {""}


class TestTheCollector:
    @pytest.fixture
    def collector(self, as_account, tmp_path):
        as_account("full-warpwatch-collector", "full")
        names = (f"full-warpwatch-{suffix}" for suffix in ("join", "metrics", "ca", "agent"))
        with QuickCollector(tmp_path, kubernetes=KubernetesSettings(*names)) as collector:
            yield collector

    def test_it_fills_the_secrets_and_agents_enrol_with_them(self, plane, collector, tmp_path):
        def token(name, old=None):
            return until(lambda: (new := secret(plane, "full", f"full-warpwatch-{name}")) != old and new)

        def joins(state, node_token=""):
            files = write_tree(tmp_path / state, {"node": node_token})
            asyncio.run(enrol(collector.grpc, JoinToken.parse(join["token"]), "gpu-1", files, files / "node"))

        def node_token(release, account):
            pod = schedule(plane, the_pod(plane, release, "agent"), "gpu-1")
            bound = ("--audience=warpwatch", "--bound-object-kind=Pod", f"--bound-object-name={pod}")
            return plane.kubectl("create", "token", account, "-n", release, *bound)

        metrics, first = token("metrics"), token("join")
        headers = {"Authorization": f"Bearer {metrics['token']}"}
        assert "warpwatch_build_info" in httpx.get(f"{collector.url}/metrics", headers=headers).text
        collector.parts.tokens.revoke(first["id"])
        join = token("join", first)
        joins("first machine")

        unbound = plane.kubectl(
            "create", "token", "full-warpwatch-agent", "-n", "full", "--audience=warpwatch"
        )
        for wrong in ("", "nonsense", unbound, node_token("warpwatch", "warpwatch-agent")):
            with pytest.raises(WarpwatchError, match="already enrolled"):
                joins("second machine", wrong)
        before = collector.parts.enrolments.get("gpu-1").id
        joins("second machine", node_token("full", "full-warpwatch-agent"))
        assert collector.parts.enrolments.get("gpu-1").id != before

        plane.install("full", EVERYTHING)
        collector.all_jobs_succeed()
        assert (token("metrics"), token("join")) == (metrics, join)

        (tmp_path / "follower").mkdir()
        share_ca("full-warpwatch-ca", tmp_path / "follower")
        assert Authority(tmp_path / "follower").sha256 == collector.parts.authority.sha256
        Authority(tmp_path / "stranger")
        with pytest.raises(InputError, match="differs from the CA"):
            share_ca("full-warpwatch-ca", tmp_path / "stranger")


def test_the_kubernetes_settings_are_refused_outside_a_pod(tmp_path, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(InputError, match="only in a Kubernetes pod"):
        share_ca("ca", tmp_path)
