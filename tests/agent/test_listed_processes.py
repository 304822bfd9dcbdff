from warpwatch_agent.capture.policy import PolicyFile
from warpwatch_agent.capture.targets import Targets

pytest_plugins = ["tests.support.nvml_rig"]


def test_gpus_that_list_their_processes_at_different_ticks_keep_them_all(make_rig, tmp_path):
    rig, targets = make_rig(gpus=2), Targets([], PolicyFile(tmp_path, tmp_path / "policy.toml"))
    for pid, gpu in enumerate(rig.nvml.gpus, 40):
        gpu.answers["ComputeRunningProcesses()"] = [{"pid": pid, "usedGpuMemory": 2**30}]

    def pids_at(second):
        targets.observe(rig.at(second).samples)
        return sorted(process.pid for process in targets.processes)

    pids_at(0)
    rig.source._monitors[1]._gpu._whole._process_timer._next_s += 1
    assert [pids_at(second) for second in range(1, 25)] == [[40, 41]] * 24

    rig.nvml.gpus[1].answers["ComputeRunningProcesses()"] = []
    assert [pids_at(second) for second in range(25, 45)][-1] == [40]
