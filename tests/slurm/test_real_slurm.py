"""Jobs of a real Slurm, on two nodes that are both this machine. Only the GPUs are recordings."""

import json
import os
import shlex
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support import slurm_cluster
from tests.support.capture_host import OPEN_POLICY
from tests.support.fleet import CollectorProcess
from tests.support.waiting import until
from tests.support.watched_program import recorded_gpu
from warpwatch_agent.slurm import listed_id
from warpwatch_agent.workload import describe

pytestmark = pytest.mark.skipif(not slurm_cluster.AVAILABLE, reason="needs root, slurmctld, slurmd and munge")

# Each task says who it is, by what Slurm has told it, and then becomes its arguments.
TASK = '#!/bin/sh\necho $$ > "pids/$1.$SLURM_PROCID$SLURM_ARRAY_TASK_ID"\nshift\nexec "$@"\n'
SLEEP = "sleep 600"
PYTHON = f"{shlex.quote(sys.executable)} fit.py"
NODES = {"wwtest1": "cgroup" if slurm_cluster.HAS_CGROUP_V1 else "linuxproc", "wwtest2": "linuxproc"}


@pytest.fixture(scope="module")
def jobs():
    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are closed to other users
        (folder := Path(name)).chmod(0o755)
        (folder / "pids").mkdir()
        (folder / "pids").chmod(0o777)
        (folder / "task").write_text(TASK)
        (folder / "task").chmod(0o755)
        (folder / "fit.py").write_text("import threading\nthreading.Event().wait()\n")
        (folder / "mixed.sh").write_text(
            "#!/bin/sh\n#SBATCH -w wwtest1\n#SBATCH hetjob\n#SBATCH -w wwtest2\n"
            f"srun ./task mixed {SLEEP} : ./task mixed {SLEEP}\n"
        )
        with slurm_cluster.slurm_cluster(folder, NODES) as cluster:
            submit = cluster.submit
            ids = {
                "first": submit("-Jtrain", "-N2", f"--wrap=srun ./task first {PYTHON}"),
                "second": submit("-Jtrain", "-N2", f"--wrap=srun ./task second {PYTHON}"),
                "other": submit("-Jtrain", f"--wrap=./task other env -i {SLEEP}; :", user="nobody"),
                "array": submit("-Jsweep", "--array=3-4", f"--wrap=./task array {SLEEP}"),
                "unnamed": submit(f"--wrap=./task unnamed {PYTHON}"),
                "mixed": submit("mixed.sh"),
            }
            until(lambda: sum(file.stat().st_size > 0 for file in (folder / "pids").iterdir()) == 10)
            pids = {file.name: int(file.read_text()) for file in (folder / "pids").iterdir()}
            until(lambda: all(describe(pid).name.startswith(("python", "sleep")) for pid in pids.values()))
            yield SimpleNamespace(cluster=cluster, ids=ids, pids=pids)


def test_each_task_has_its_jobs_name_and_id(jobs):
    found = {task: describe(pid) for task, pid in jobs.pids.items()}
    assert {task: each.workload for task, each in found.items()} == {
        **dict.fromkeys(("first.0", "first.1", "second.0", "second.1"), "slurm/root/train"),
        "other.0": "slurm/nobody/train",
        "array.03": "slurm/root/sweep/3",
        "array.04": "slurm/root/sweep/4",
        "unnamed.0": "slurm/root/fit.py",
        **dict.fromkeys(("mixed.0", "mixed.1"), "slurm/root/mixed.sh"),
    }
    assert all(found[f"{name}.0"].job == jobs.ids[name] for name in ("first", "second", "other", "unnamed"))
    queue = jobs.cluster.run("squeue", "--noheader", "--array", "--format=%A %i").splitlines()
    assert {f"{each.job} {listed_id(each.job) or each.job}" for each in found.values()} == set(queue)


@pytest.mark.skipif(not slurm_cluster.HAS_CGROUP_V1, reason="needs cgroup v1")
def test_one_node_has_cgroups_and_the_other_has_none(jobs):
    first, second = (Path(f"/proc/{jobs.pids[f'first.{rank}']}/cgroup").read_text() for rank in (0, 1))
    assert f"/slurm_wwtest1/uid_0/job_{jobs.ids['first']}/step_0" in first and "wwtest" not in second


def test_a_job_is_captured_by_its_id_without_the_other_of_its_name(jobs, tmp_path):
    pids = [jobs.pids[f"{name}.{rank}"] for name in ("first", "second") for rank in (0, 1)]
    (tmp_path / "agent-gpu-1").mkdir()
    (tmp_path / "agent-gpu-1/policy.toml").write_text(OPEN_POLICY.replace('["*"]', '["slurm/*"]', 1))
    env = recorded_gpu(tmp_path / "gpu-1", pids)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, (env["PYTHONPATH"], os.environ.get("PYTHONPATH"))))
    with (
        CollectorProcess(tmp_path) as collector,
        collector.agent("gpu-1", env=env),
    ):
        client = collector.client()
        (offer,) = until(
            lambda: [each for each in client.capture_offers() if each.connected and each.targets]
        )
        done = collector.run(
            "capture", "--job", jobs.ids["second"], "--all-ranks", "--seconds", "0.5", "--json"
        )
    assert {target.slurm_job: sorted(target.pids) for target in offer.targets} == {
        jobs.ids["first"]: sorted(pids[:2]),
        jobs.ids["second"]: sorted(pids[2:]),
    }
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert [rank["rank"] for rank in report["ranks"]] == [0, 1]
    assert (report["capture"]["workload"], report["capture"]["slurm_job"]) == (
        "slurm/root/train",
        jobs.ids["second"],
    )
