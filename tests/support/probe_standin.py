"""Builds the probe with the stand-ins for CUDA and CUPTI, and runs the program that uses them."""

import os
import shutil
import subprocess
import tempfile

import pytest

from tests.support import aarch64
from tests.support.paths import ROOT

SOURCES = ROOT / "agent" / "probe"
STANDIN = ROOT / "tests" / "probe" / "standin"
DETACHED, RESIDENT, RECORDING = 0, 1, 2  # the program's answers to "state"


def build(folder, sanitizers=None, cupti="libcupti.so.13", sources=SOURCES, compiler="gcc", defines=()):
    if not shutil.which(compiler):
        pytest.skip("no C compiler")
    flags = [
        "-std=gnu11",
        "-g",
        "-Wall",
        "-Wextra",
        "-Werror",
        f"-iquote{SOURCES}",
        "-fPIC",
        *(f"-D{define}" for define in ("SECOND_MS=20", *defines)),
    ]
    flags += [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"] if sanitizers else []

    def gcc(output, *arguments):
        subprocess.run([compiler, *flags, *arguments, "-o", folder / output, "-pthread", "-ldl"], check=True)

    driver = [folder / "libcuda.so.1", f"-Wl,-rpath,{folder}"]
    (folder / "cupti").mkdir()
    gcc("probe.so", "-shared", "-fvisibility=hidden", *sources.glob("*.c"))
    gcc("libcuda.so.1", "-shared", "-Wl,-soname,libcuda.so.1", STANDIN / "driver.c")
    gcc(f"cupti/{cupti}", "-shared", f"-Wl,-soname,{cupti}", STANDIN / "cupti.c", *driver)
    gcc("libnccl.so.2", "-shared", "-xc", os.devnull)
    gcc("program", STANDIN / "program.c", *driver)
    return folder


class Program:
    """Leaving it checks that it exits cleanly, and that no sanitizer, nor the probe, printed anything."""

    def __init__(self, built, run_dir, workload="demo", prefix=(), **variables):
        env = {
            "PATH": os.environ["PATH"],
            "CUDA_INJECTION64_PATH": built / "probe.so",
            "NVTX_INJECTION64_PATH": built / "probe.so",
            "WARPWATCH_PROBE_SOCKET": f"/nowhere/probe.sock:{run_dir}/probe.sock",
            "WARPWATCH_CUPTI_PATH": built / "cupti",
            "WARPWATCH_WORKLOAD": workload,
            "LD_LIBRARY_PATH": built,
            "TSAN_OPTIONS": "atexit_sleep_ms=0",
            "ASAN_OPTIONS": "detect_leaks=0",  # It needs ptrace, and the probe never calls malloc.
        }
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        # ThreadSanitizer cannot cope with the address randomisation of recent kernels.
        runner = aarch64.emulator() if aarch64.needs_emulator(built / "program") else ["setarch", "-R"]
        command = [*prefix, *runner, built / "program"]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command, env=env | variables, stdin=pipe, stdout=pipe, stderr=self._errors, text=True, bufsize=1
        )
        self.expected_status = 0

    def __enter__(self):
        self.do("state")
        return self

    def __exit__(self, *error):
        self.end()

    def do(self, command, times=1):
        self.process.stdin.write(f"{command} {times}\n")
        answer = self.process.stdout.readline()
        assert answer, self._printed()
        return int(answer)

    def end(self):
        if not self.process.stdin.closed:
            rest, _ = self.process.communicate(timeout=60)
            assert (self._printed(), rest, self.process.returncode) == ("", "", self.expected_status)
            self._errors.close()

    def _printed(self):
        self._errors.seek(0)
        return self._errors.read()
