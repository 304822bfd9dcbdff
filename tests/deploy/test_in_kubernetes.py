"""Builds both images, and installs the chart on a real node. TEST_IMAGES names a folder to build in."""

import json
import os
from pathlib import Path

import pytest

from tests.support.control_plane import resource
from tests.support.images import BASE, build_images
from tests.support.kubernetes_node import NODE, cluster
from tests.support.paths import ROOT
from tests.support.waiting import until
from tests.support.watched_program import SOURCE
from warpwatch_proto import VERSION

pytestmark = [
    pytest.mark.skipif(not os.environ.get("TEST_IMAGES"), reason="TEST_IMAGES is not set"),
    pytest.mark.timeout(2400),
]

TRAINER = "a-trainer-whose-name-is-so-long-that-its-pods-names-are-cut"
# In place of NVIDIA's toolkit: two recorded H200s. The first lists the processes of the test's program.
SITE = """
import glob, pathlib, pynvml, sys, types
sys.modules["pytest"] = types.ModuleType("pytest")
from tests.support.fake_nvml import MEMORY, FakeNvml
from warpwatch_agent.sources import processes

def listed(*_):
    files = map(pathlib.Path, glob.glob("/proc/[0-9]*/cmdline"))
    pids = [int(f.parent.name) for f in files if f.exists() and b"augment_batch" in f.read_bytes()]
    return [{"pid": pid, "usedGpuMemory": 2**30} for pid in pids]

pynvml.nvmlLib = nvml = FakeNvml(2)
nvml.second = 19
nvml.gpus[0].answers["ComputeRunningProcesses()"] = listed
nvml.gpus[1].answers["ComputeRunningProcesses()"] = []
processes._GPU_FILES += ("/dev/null",)
"""
FAKE_GPUS = {
    "env": [{"name": "PYTHONPATH", "value": "/fake/site:/fake"}],
    "volumes": [
        {"name": "site", "configMap": {"name": "site"}},
        {"name": "tests", "hostPath": {"path": str(ROOT / "tests")}},
    ],
    "volumeMounts": [
        {"name": "site", "mountPath": "/fake/site"},
        {"name": "tests", "mountPath": "/fake/tests"},
    ],
}


def deployment(name, command, **container):
    container = {"name": "main", "image": BASE, "command": command, **container}
    pod = {"containers": [container], "securityContext": {"runAsUser": 1000}}
    template = {"metadata": {"labels": {"app": name}}, "spec": pod}
    return resource(
        "apps/v1", "Deployment", name, {"selector": {"matchLabels": {"app": name}}, "template": template}
    )


def volume(site, name):
    site.shell(f"install -d -o 7470 /var/lib/{name}")
    spec = {"capacity": {"storage": "100Gi"}, "accessModes": ["ReadWriteOnce"]}
    return resource("v1", "PersistentVolume", name, spec | {"hostPath": {"path": f"/var/lib/{name}"}})


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    archives = build_images(Path(os.environ["TEST_IMAGES"]).absolute())
    with cluster(tmp_path_factory.mktemp("node"), archives, ["GPU-00000001"]) as site:
        config = resource("v1", "ConfigMap", "site", namespace="warpwatch") | {
            "data": {"sitecustomize.py": SITE}
        }
        site.create(
            volume(site, "first"),
            resource("v1", "Namespace", "warpwatch"),
            config,
            deployment(TRAINER, ["python3", "-c", SOURCE]),
            deployment("notebook", ["sleep", "infinity"], resources={"limits": {"nvidia.com/gpu": 1}}),
        )
        site.install("warpwatch", {"agent": FAKE_GPUS})
        site.publish("warpwatch", "warpwatch")
        site.token = in_collector(site, "warpwatch", "token", "--role", "admin").strip()
        yield site


def in_collector(site, *command, collector=0):
    return site.kubectl("-n", "warpwatch", "exec", f"warpwatch-collector-{collector}", "--", *command)


def warpwatch(site, *args, collector=0):
    return json.loads(
        in_collector(
            site, "env", f"WARPWATCH_TOKEN={site.token}", "warpwatch", *args, "--json", collector=collector
        )
    )


def agents(site):
    return site.get("pods", "-n", "warpwatch", "-l", "app.kubernetes.io/name=warpwatch-agent")


def online(site):
    return [host for host in warpwatch(site, "hosts") if host["online"]]


def test_the_agent_enrols_by_itself_and_names_a_process_in_another_container(site):
    columns = "host, workload, container, image, user, namespace"
    sql = f"SELECT DISTINCT {columns} FROM process_samples"
    rows = until(lambda: warpwatch(site, "query", sql), "a process", 280)
    named = [NODE, f"default/{TRAINER}", "main", BASE, "1000", "default"]
    assert [list(row.values()) for row in rows] == [named]
    assert [host["problems"] for host in online(site)] == [[]]


def test_a_gpu_with_no_process_belongs_to_the_pod_that_holds_it(site):
    sql = "SELECT DISTINCT gpu, workload FROM samples WHERE gpu = 1 AND workload != ''"
    assert until(lambda: warpwatch(site, "query", sql)) == [{"gpu": 1, "workload": "default/notebook"}]


def test_it_takes_the_stacks_of_an_unchanged_pod(site):
    capture = warpwatch(site, "capture", NODE, "--workload", f"default/{TRAINER}", "--seconds", "2")
    assert "augment_batch" in [function["name"] for function in capture["functions"]]
    assert "libz" in json.dumps(capture["findings"])  # from the native stacks
    assert [warning.partition(",")[0] for warning in capture["warnings"]] == [
        "The GPU's counters are missing"
    ]


def test_the_agent_leaves_for_a_driver_upgrade_and_a_new_machine_takes_the_nodes_name(site):
    until(lambda: online(site))
    site.kubectl(
        "label", "--overwrite", "node", NODE, "nvidia.com/gpu.deploy.client=paused-for-driver-upgrade"
    )
    until(lambda: not agents(site) and not online(site), "the agent to leave")
    site.shell("rm -r /var/lib/warpwatch/agent")
    site.kubectl("label", "--overwrite", "node", NODE, "nvidia.com/gpu.deploy.client=true")
    assert [host["name"] for host in until(lambda: online(site))] == [NODE]
    assert agents(site)[0]["status"]["containerStatuses"][0]["restartCount"] == 0


def test_an_upgrade_moves_to_a_server_with_two_collectors_and_another_policy(site):
    """chdb stands in for the server."""
    serve = "import sys, types; sys.modules['pytest'] = types.ModuleType('pytest')"
    serve += "\nfrom tests.support.chdb_server import serve; serve('/tmp/store', 9000, host='')"
    server = deployment("server", ["python", "-c", serve], image=f"localhost/warpwatch-collector:{VERSION}")
    spec = server["spec"]["template"]["spec"]
    spec["containers"][0] |= {"workingDir": "/fake", "volumeMounts": FAKE_GPUS["volumeMounts"][1:]}
    spec["volumes"] = FAKE_GPUS["volumes"][1:]
    site.create(server, volume(site, "second"))
    address = until(
        lambda: site.kubectl("get", "pods", "-l", "app=server", "-o", "jsonpath={..status.podIP}")
    )
    site.kubectl(
        "-n",
        "warpwatch",
        "create",
        "secret",
        "generic",
        "database",
        f"--from-literal=url=clickhouse://{address}:9000/warpwatch",
    )
    values = {
        "agent": FAKE_GPUS | {"waitForToolkit": True},
        "collector": {"replicas": 2},
        "clickhouse": {"urlSecret": "database"},
        "policy": 'version = 1\ntools = ["watch"]\nworkloads = ["other/*"]',
    }
    site.install("warpwatch", values)
    site.kubectl("-n", "warpwatch", "rollout", "status", "statefulset/warpwatch-collector", "--timeout=280s")
    site.publish("warpwatch", "warpwatch")
    site.publish_peers("warpwatch-peers", "warpwatch")
    assert not online(site), "the agent waits for the toolkit"
    site.shell("touch /run/nvidia/validations/toolkit-ready")
    for number in (0, 1):  # One is a follower, which passes the request to the leader.
        until(
            lambda number=number: [
                host for host in warpwatch(site, "hosts", collector=number) if host["online"]
            ],
            "the agent",
        )
        with pytest.raises(AssertionError, match="policy"):
            warpwatch(site, "capture", NODE, "--workload", f"default/{TRAINER}", collector=number)
