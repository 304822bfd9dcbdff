"""A cluster of one real node, with containerd and a kubelet, in a runc container that has no network.

The GPUs and their device plugin are stand-ins. dnsmasq, with the Services' endpoints, stands in for the
cluster's DNS and proxy.
"""

import json
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from tests.support.control_plane import GPU_NODE, ControlPlane, programs, resource
from tests.support.images import PAUSE
from tests.support.paths import ROOT
from tests.support.waiting import until

NODE = "gpu-1"
_ADDRESS = "10.96.0.1"  # of the node, and of the Service `kubernetes`
_PATH = "PATH=/usr/sbin:/usr/bin"
# The kubelet would set these for the whole machine, so it is shown files that have its values already.
_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1000000,
    "kernel/keys/root_maxbytes": 25000000,
}
_CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni" }}
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.nvidia.runtime_type = "io.containerd.runc.v2"
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "clusterDNS": [_ADDRESS],
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    "protectKernelDefaults": True,
    "failSwapOn": False,
    "failCgroupV1": False,
    "oomScoreAdj": 0,
    "makeIPTablesUtilChains": False,
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "1Mi"},
    "syncFrequency": "5s",
    "volumePluginDir": "/var/lib/volume-plugins",
}


class Cluster(ControlPlane):
    def shell(self, script):
        return subprocess.run(
            [*self.inside, "sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    def publish(self, service, namespace):
        """Give the Service's name to its first ready pod."""

        def ready():
            slices = self.get(
                "endpointslices", "-n", namespace, "-l", f"kubernetes.io/service-name={service}"
            )
            endpoints = (endpoint for each in slices for endpoint in each["endpoints"] or ())
            return next((each["addresses"][0] for each in endpoints if each["conditions"]["ready"]), None)

        address = until(ready, f"a ready pod of {service}", 280)
        (self.folder / "hosts" / service).write_text(f"{address} {service}.{namespace}.svc.cluster.local\n")

    def publish_peers(self, service, namespace):
        """Give each pod of a headless Service its name."""
        (found,) = self.get("endpointslices", "-n", namespace, "-l", f"kubernetes.io/service-name={service}")
        domain = f"{service}.{namespace}.svc.cluster.local"
        lines = (f"{each['addresses'][0]} {each['hostname']}.{domain}\n" for each in found["endpoints"])
        (self.folder / "hosts" / service).write_text("".join(lines))


@contextmanager
def cluster(folder, archives, gpus):
    """`archives` are the images to load, and `gpus` the UUIDs that the device plugin offers."""
    for name in ("cni", "hosts", "root/var/lib/kubelet", "root/var/log", "root/var/tmp", "root/tmp"):
        (folder / name).mkdir(parents=True)
    addresses = {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}
    network = {"cniVersion": "0.4.0", "name": "pods", "type": "ptp", "ipam": addresses}
    (folder / "cni/pods.conf").write_text(json.dumps(network))
    (folder / "containerd.toml").write_text(_CONTAINERD.format(pause=PAUSE, folder=folder))
    (folder / "kubelet.json").write_text(json.dumps(_KUBELET))
    with (
        _sandbox(folder, [archives[0].parent, programs(), ROOT]) as inside,
        Cluster(folder, _ADDRESS, 443, inside) as plane,
    ):
        plane.start("containerd", config=folder / "containerd.toml")
        plane.start("kube-scheduler", kubeconfig=plane.kubeconfig, secure_port=0, leader_elect="false")
        plane.shell(f"dnsmasq -C /dev/null -u root -R -h --local=/#/ --hostsdir={folder}/hosts --pid-file")
        until((folder / "root/run/containerd/containerd.sock").exists, "containerd")
        for archive in archives:
            plane.shell(f"ctr --namespace k8s.io images import {archive}")
        labels = ",".join(f"{key}={value}" for key, value in GPU_NODE.items())
        kubelet = {"hostname_override": NODE, "node_ip": _ADDRESS, "node_labels": labels}
        plane.start("kubelet", kubeconfig=plane.kubeconfig, config=folder / "kubelet.json", **kubelet)
        plane.create(resource("node.k8s.io/v1", "RuntimeClass", "nvidia") | {"handler": "nvidia"})
        until(lambda: any(_is_ready(node) for node in plane.get("nodes")), "the node")
        plane.kubectl("taint", "node", NODE, "node.kubernetes.io/not-ready-", check=False)
        with _device_plugin(folder / "root/var/lib/kubelet/device-plugins", gpus):
            yield plane


def _is_ready(node):
    return any((each["type"], each["status"]) == ("Ready", "True") for each in node["status"]["conditions"])


@contextmanager
def _sandbox(folder, shown):
    """The words that run a command in it. Every process, mount and control group in it ends with it."""
    for link in ("bin", "sbin", "lib", "lib64"):
        (folder / "root" / link).symlink_to(f"usr/{link}")
    (folder / "root/var/run").symlink_to("../run")
    (folder / "root/run").mkdir()
    listed = subprocess.run(["setpriv", "--dump"], capture_output=True, text=True, check=True).stdout
    held = [f"CAP_{name.upper()}" for name in listed.split("bounding set: ")[1].split()[0].split(",")]
    binds = [(path, "ro") for path in ("/usr", "/etc", *shown)] + [(folder, "rw")]
    config = {
        "ociVersion": "1.0.2",
        "hostname": NODE,
        "root": {"path": "root"},
        "process": {
            "args": ["sh", "-c", "while :; do sleep 1 & wait; done"],
            "cwd": "/",
            "env": [_PATH, "HOME=/tmp"],
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), held),
        },
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
            {"destination": "/dev/pts", "type": "devpts", "source": "devpts", "options": ["newinstance"]},
            {"destination": "/sys", "type": "sysfs", "source": "sysfs", "options": ["ro"]},
            {"destination": "/sys/fs/cgroup", "type": "cgroup", "source": "cgroup"},
            *({"destination": str(p), "source": str(p), "options": ["bind", mode]} for p, mode in binds),
        ],
        "linux": {
            "cgroupsPath": f"warpwatch-node-{os.getpid()}",
            "resources": {"devices": [{"allow": True, "access": "rwm"}]},
            "namespaces": [{"type": kind} for kind in ("pid", "mount", "network", "ipc", "uts", "cgroup")],
        },
    }
    (folder / "config.json").write_text(json.dumps(config))
    runc = ["runc", "--root", folder / "runc"]
    script = [
        "mount --make-rshared /",
        "touch /dev/kmsg",
        f"ip link set lo up && ip link add node type veth && ip address add {_ADDRESS}/32 dev node",
        "ip link set node up && ip route add default dev node",
        *(
            f"echo {v} >/tmp/{n} && mount --bind /tmp/{n} /proc/sys/{k}"
            for n, (k, v) in enumerate(_SYSCTLS.items())
        ),
    ]
    quiet = dict.fromkeys(("stdin", "stdout"), subprocess.DEVNULL)
    try:
        subprocess.run([*runc, "run", "--detach", "--bundle", folder, NODE], check=True, **quiet)
        subprocess.run([*runc, "exec", NODE, "sh", "-ec", "\n".join(script)], check=True)
        yield [*runc, "exec", NODE]
    finally:
        subprocess.run([*runc, "delete", "--force", NODE], check=False)


def _field(number, value):
    """A field of a protobuf message, of under 128 bytes."""
    value = value.encode() if isinstance(value, str) else value
    return bytes([number << 3 | 2, len(value)]) + value


@contextmanager
def _device_plugin(folder, gpus):
    ended = threading.Event()

    def list_and_watch(request, context):
        yield b"".join(_field(1, _field(1, uuid) + _field(2, "Healthy")) for uuid in gpus)
        ended.wait()

    methods = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(lambda *_: _field(1, b"")),
    }
    handler = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
    server, short = grpc.server(ThreadPoolExecutor(4), [handler]), os.open(folder, os.O_PATH)
    sockets = f"unix:/proc/self/fd/{short}"  # A socket's path may have only 107 bytes.
    server.add_insecure_port(f"{sockets}/gpu.sock")
    server.start()
    try:
        with grpc.insecure_channel(f"{sockets}/kubelet.sock") as kubelet:
            request = _field(1, "v1beta1") + _field(2, "gpu.sock") + _field(3, "nvidia.com/gpu")
            kubelet.unary_unary("/v1beta1.Registration/Register")(request, timeout=60, wait_for_ready=True)
        yield
    finally:
        ended.set()
        server.stop(None)
        os.close(short)
