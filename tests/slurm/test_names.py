"""Each form that Slurm gives a job's processes, in made-up `/proc` trees."""

import pytest
from hypothesis import given, strategies as st

from tests.support.fake_tree import add_process, write_tree
from warpwatch_agent.capture.targets import is_among
from warpwatch_agent.capture.tool import Target
from warpwatch_agent.workload import MAX_NAME_CHARS, describe

SLUID = "sEKNKTV3WPV500"
SCOPE = "/system.slice/slurmstepd.scope"
TASK = f"{SCOPE}/job_812/step_0/user/task_1"
PYTHON = ("/usr/bin/python3", "fit.py")


def variables(name="train", id=812, **more):
    return [f"SLURM_JOB_NAME={name}", f"SLURM_JOB_ID={id}", *(f"SLURM_{k}={v}" for k, v in more.items())]


def add_stepd(root, pid, title="812.0", cgroup="/system.slice/slurmd.service", uid=0):
    add_process(root, pid, ["/usr/sbin/slurmstepd"], cgroup=cgroup, uid=uid)
    write_tree(root, {f"proc/{pid}/cmdline": f"slurmstepd: [{title}]\0\0"})


def named(root, pid=7, command=PYTHON, **process):
    add_process(root, pid, command, **{"uid": 70001, "cgroup": TASK, "environ": variables()} | process)
    subject = describe(pid, root)
    return subject.workload, subject.job


@pytest.mark.parametrize(
    "cgroup",
    [
        TASK,
        f"{SCOPE}/job_812/step_batch/user/task_special",
        f"{SCOPE}/job_812/step_extern/user/task_0",
        f"{SCOPE}/job_812/step_interactive/user/task_0",
        "/system.slice/gpu01_slurmstepd.scope/job_812/step_0/user/task_0",
        "/hpc.slice/gpu_a-1.lab_slurmstepd.scope/job_812/step_0/user/task_0",
        "/../slurmstepd.scope/job_812/step_0/user/task_0",  # from an agent's own cgroup namespace
        f"/kubepods.slice/cri-containerd-{'4f' * 32}.scope{TASK}",  # slurmd in a pod
        f"{TASK}/libpod-payload-{'4f' * 32}",
        f"{TASK}/slurmstepd.scope/job_5",
        "4:memory:/slurm/uid_70001/job_812/step_0/task_0\n0::/system.slice/slurmd.service\n",
        "9:name=systemd:/\n6:freezer:/slurm_gpu01/uid_70001/job_812/step_batch\n",
        "3:cpuset:/slurm/uid_70001/job_812\n",
    ],
)
def test_each_form_of_cgroup(tmp_path, cgroup):
    assert named(tmp_path, cgroup=cgroup) == ("slurm/70001/train", "812")


@pytest.mark.parametrize(
    "cgroup",
    [
        f"{SCOPE}/system",
        "/user.slice/user-70001.slice/session-4.scope",
        "/user.slice/user-70001.slice/user@70001.service/slurmstepd.scope/job_812",
        "/ci.slice/job_812",
    ],
)
def test_a_user_cannot_put_a_process_into_a_job(tmp_path, cgroup):
    add_stepd(tmp_path, 6, uid=70001)
    assert named(tmp_path, cgroup=cgroup, parent=6) == ("fit.py", "")


def test_a_sluid_takes_its_id_from_slurmstepd_and_not_from_the_user(tmp_path):
    add_stepd(tmp_path, 3, "5.0", f"{SCOPE}/s5K1KKYAYG5D00/step_0/slurm")
    add_stepd(tmp_path, 4, "812.extern stepmgr", f"{SCOPE}/{SLUID}/step_extern/slurm")
    cgroup = f"{SCOPE}/{SLUID}/step_0/user/task_0"
    assert named(tmp_path, 7, cgroup=cgroup, environ=variables(id=5)) == ("slurm/812", "812")
    assert named(tmp_path, 8, cgroup=cgroup) == ("slurm/70001/train", "812")


@pytest.mark.parametrize(
    ("environ", "expected"), [(variables(), ("slurm/70001/train", "812")), ([], (f"slurm/{SLUID}", SLUID))]
)
def test_a_sluid_whose_slurmstepd_is_out_of_sight(tmp_path, environ, expected):
    assert named(tmp_path, cgroup=f"{SCOPE}/{SLUID}/step_0/user/task_0", environ=environ) == expected


def test_without_cgroups_the_job_is_that_of_the_ancestor(tmp_path):
    add_stepd(tmp_path, 5)
    add_process(tmp_path, 6, ["/usr/bin/apptainer"], parent=5, environ=variables())
    assert named(tmp_path, cgroup="/", parent=6, environ=[]) == ("slurm/70001/train", "812")


def test_the_name_is_the_one_that_slurm_gave(tmp_path):
    add_process(tmp_path, 6, ["/bin/bash"], environ=variables())
    assert named(tmp_path, parent=6, environ=variables("bash"))[0] == "slurm/70001/train"


def test_a_job_keeps_its_name_when_its_environment_is_overwritten(tmp_path):
    assert named(tmp_path) == named(tmp_path, environ=[]) == ("slurm/70001/train", "812")
    assert named(tmp_path, environ=[], cgroup=f"{SCOPE}/job_813") == ("slurm/813", "813")


def test_reruns_share_a_workload_and_users_do_not(tmp_path):
    assert named(tmp_path, 8, cgroup=f"{SCOPE}/job_9", environ=variables(id=9)) == ("slurm/70001/train", "9")
    assert named(tmp_path, uid=70002, environ=variables(JOB_USER=70001))[0] == "slurm/70002/train"


@pytest.mark.parametrize("name", ["bash", "wrap", "interactive", "python3.12", "sys/dashboard/sys/lab", " "])
def test_a_generic_name_gives_way_to_the_program(tmp_path, name):
    assert named(tmp_path, environ=variables(name))[0] == "slurm/70001/fit.py"
    notebook = ("/usr/bin/python3", "-m", "ipykernel_launcher")
    assert named(tmp_path, command=notebook, environ=variables(name))[0] == "slurm/812"


def test_an_arrays_tasks_stay_apart_however_long_the_name(tmp_path):
    names = {
        named(tmp_path, environ=variables("x" * 200 + end, ARRAY_JOB_ID=800, ARRAY_TASK_ID=index))[0]
        for end in "ab"
        for index in (1, 7)
    }
    assert len(names) == 4 and {name.rpartition("/")[2] for name in names} == {"1", "7"}


def test_a_given_name_wins_and_the_job_is_still_known(tmp_path):
    assert named(tmp_path, environ=[*variables(), "WARPWATCH_WORKLOAD=llm"]) == ("llm", "812")


def test_no_other_variable_is_taken(tmp_path):
    secrets = ["X=SLURM_JOB_NAME=hunter2", "MY_SLURM_JOB_NAME=hunter2", "SLURM_ARRAY_TASK_ID=hunter2"]
    add_process(tmp_path, 7, cgroup=TASK, environ=[*variables(), *secrets])
    subject = describe(7, tmp_path)
    assert subject.workload == "slurm/root/train" and "hunter2" not in repr(subject)


@given(st.binary(max_size=300), st.binary(max_size=30))
def test_any_bytes_give_a_printable_name(tmp_path, name, index):
    add_process(tmp_path, 7, cgroup=TASK)
    write_tree(tmp_path, {"proc/7/environ": b"SLURM_JOB_NAME=%s\0SLURM_ARRAY_TASK_ID=%s" % (name, index)})
    workload = describe(7, tmp_path).workload
    assert workload.startswith("slurm/root/") and workload.isprintable() and len(workload) <= MAX_NAME_CHARS


@pytest.mark.parametrize(
    ("workload", "pattern", "allowed"),
    [
        ("slurm/ml/train", "slurm/*", True),
        ("slurm/ml/train", "slurm/812", True),
        ("slurm/ml/train", "slurm/813", False),
        ("llm", "slurm/*", False),
    ],
)
def test_a_policy_may_name_a_job_by_its_id(workload, pattern, allowed):
    assert is_among(Target("watch", workload, 0, 0, slurm_job="812"), [pattern]) == allowed
