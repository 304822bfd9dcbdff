import dataclasses
import glob
import logging
import tempfile
from pathlib import Path
from typing import Any

import click

from warpwatch import service, settings


@click.command()
@click.option("--demo", is_flag=True, help="Show a small fleet played from recordings. It keeps nothing.")
@click.option("--demo-without-gpu", is_flag=True, help="Show the demo if this machine has no GPU.")
@settings.data_option
@settings.grpc_option
@settings.http_option
@settings.config_option
def command(demo: bool, demo_without_gpu: bool, config: Path | None, **flags: Any) -> None:
    """Run a collector, its dashboard and an agent for this machine."""
    service.prepare(logging.WARNING)
    with service.collector_extra():
        from warpwatch.one_machine import run_demo, run_here
        from warpwatch_collector.settings import CollectorSettings

    chosen = settings.load(CollectorSettings, "collector", config, **flags)
    if not demo and not _has_gpu():
        demo = demo_without_gpu
        instead = (
            "so here is the demo." if demo else "so only its host is sampled. Try `warpwatch up --demo`."
        )
        click.echo(f"This machine has no NVIDIA GPU, {instead}", err=True)
    if demo:
        if flags["data"]:
            click.echo(f"The demo keeps nothing, so it does not use --data {flags['data']}.", err=True)
        if chosen.receivers or chosen.clickhouse:  # made-up hosts must reach no real store or pager
            click.echo("The demo uses neither your receivers nor your ClickHouse server.", err=True)
        with tempfile.TemporaryDirectory(prefix="warpwatch-demo-") as folder:
            apart = dataclasses.replace(chosen, data=Path(folder), clickhouse=None, receivers={})
            service.serve(run_demo(apart))
    else:
        service.serve(run_here(chosen, config))


def _has_gpu() -> bool:
    """Device nodes, WSL's stand-in for them, a loaded driver, or a Jetson."""
    signs = ("/dev/nvidia[0-9]*", "/usr/lib/wsl/lib/libnvidia-ml.so*", "/etc/nv_tegra_release")
    return any(glob.glob(sign) for sign in (*signs, "/proc/driver/nvidia/gpus/*"))
