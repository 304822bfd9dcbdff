"""A real Slurm on loopback, with its own keys, configuration and state in one folder."""

import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.waiting import until

PATH = f"{os.environ['PATH']}:/usr/sbin"
AVAILABLE = os.geteuid() == 0 and all(
    shutil.which(name, path=PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch")
)
_FREEZER = Path("/sys/fs/cgroup/freezer")
# Under cgroup v2, slurmd would need a scope from the machine's systemd, which a test should leave alone.
HAS_CGROUP_V1 = os.access(_FREEZER / "tasks", os.W_OK)


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.environ = {"PATH": PATH, "SLURM_CONF": str(folder / "slurm.conf")}

    def run(self, *command, user=None):
        done = subprocess.run(
            command, env=self.environ, cwd=self.folder, user=user, capture_output=True, text=True, timeout=60
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def submit(self, *arguments, user=None):
        return self.run("sbatch", "--parsable", "--output=/dev/null", *arguments, user=user)


@contextmanager
def slurm_cluster(folder, tracking_by_node):
    """`folder` must be open to every user. A node's tracking is "cgroup" or "linuxproc"."""
    cluster, nodes = Cluster(folder), list(tracking_by_node)
    controller_port, *ports = _free_ports(1 + len(nodes))
    common = f"""
        ClusterName=test
        SlurmctldHost={socket.gethostname().partition(".")[0]}(127.0.0.1)
        SlurmctldPort={controller_port}
        CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
        AuthInfo=socket={folder}/munge.socket
        StateSaveLocation={folder}/state
        SlurmdSpoolDir={folder}/%n
        SlurmctldPidFile={folder}/slurmctld.pid
        SlurmdPidFile={folder}/%n.pid
        SlurmdParameters=config_overrides
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU
        SchedulerParameters=bf_interval=1,batch_sched_delay=0,sched_min_interval=0
        MailProg=/bin/true
        KillWait=1
        PartitionName=all Nodes=ALL Default=YES
    """ + "".join(
        f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} CPUs=16\n"
        for node, port in zip(nodes, ports, strict=True)
    )
    for name, tracking in {"slurm": "linuxproc", **tracking_by_node}.items():
        (folder / f"{name}.conf").write_text(f"{common}ProctrackType=proctrack/{tracking}\n")
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))

    with ExitStack() as stack:

        def start(*command):
            log = stack.enter_context((folder / "daemons.log").open("a"))
            daemon = stack.enter_context(
                subprocess.Popen(command, env=cluster.environ, stdout=log, stderr=log)
            )
            stack.callback(daemon.terminate)

        stack.callback(_remove_cgroups, nodes)
        files = (f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed"))
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        until((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        for node in nodes:
            start("slurmd", "-D", "-N", node, "-f", folder / f"{node}.conf")
        until(lambda: cluster.run("sinfo", "--noheader", "--format=%t") == "idle")
        try:
            yield cluster
        finally:
            cluster.run("scancel", "--partition=all")
            until(lambda: not cluster.run("squeue", "--noheader"))


def _free_ports(count):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def _remove_cgroups(nodes):
    """slurmd leaves the empty cgroup that it made for its node."""
    for node in nodes:
        for top in _FREEZER.parent.glob(f"*/slurm_{node}"):
            for folder, _, _ in os.walk(top, topdown=False):
                os.rmdir(folder)
