"""Runs on the emulated machine: starts the commands in its arguments, and watches them in one window."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

from warpwatch_agent.capture.processes import find_process
from warpwatch_agent.capture.watch.recording import record_window

WINDOW_S = 0.5

# With the lowest priority, they leave the one processor to the recorder while it starts.
programs = [
    subprocess.Popen(command.split(), stdout=subprocess.PIPE, preexec_fn=lambda: os.nice(19))
    for command in sys.argv[1:]
]
for program in programs:
    assert program.stdout.readline() == b"ready\n"
processes = [find_process(program.pid) for program in programs]
asyncio.run(record_window(processes, WINDOW_S, Path("result").absolute(), 2**30, lambda: None, lambda: None))
for program in programs:
    program.kill()
