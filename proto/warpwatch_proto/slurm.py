"""How Slurm's jobs are named, for agents, the collector and the client alike."""

import re

PREFIX = "slurm/"
# A number, an array's task (120_7), a heterogeneous job's component (120+1), or a SLUID.
_JOB_ID = re.compile(r"[0-9]{1,10}([_+][0-9]{1,10})?|s[0-9A-Z]{13}")


def is_job_id(text: str | None) -> bool:
    return bool(text and _JOB_ID.fullmatch(text))


def job_in(workload: str | None) -> str | None:
    """The id in `slurm/ID`. Older agents name every job so, and that name still finds a job."""
    job = workload.removeprefix(PREFIX) if workload else None
    return job if job != workload and is_job_id(job) else None
