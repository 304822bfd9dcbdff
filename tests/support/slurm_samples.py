"""The samples that agents send of a Slurm job."""

import random

from warpwatch_proto.catalog import GPU, PROCESS
from warpwatch_proto.samples import Sample, Subject

TRAIN = "slurm/ml/train"


def job_samples(job, host, gpus, times_s, workload=TRAIN, util_pct=90, power_w=600):
    """A level may be a function of the GPU and the time."""
    noise = random.Random(f"{job} {host}").uniform
    for gpu in gpus:
        tags = {"uuid": f"GPU-{host}-{gpu}", "gpu": gpu, "workload": workload}
        card, process = (
            Subject(**tags, model="H100"),
            Subject(**tags, pid=100 * int(job) + gpu, user="ml", job=job),
        )
        for time_s in times_s:
            util, power = (each(gpu, time_s) if callable(each) else each for each in (util_pct, power_w))
            values = {
                "util_pct": util if util in (0, 100) else round(util + noise(-2, 2)),
                "mem_used_mib": 40_000,
            }
            yield Sample(GPU, card, time_s * 1000, values | {"power_w": round(power * noise(0.99, 1.01), 1)})
            yield Sample(PROCESS, process, time_s * 1000, values)
