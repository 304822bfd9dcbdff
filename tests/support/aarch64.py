"""Debian for arm64 under QEMU, from the folder that scripts/aarch64-root makes."""

import base64
import compileall
import platform
import shutil
import subprocess

import pytest

from tests.support.paths import ROOT

FOLDER = ROOT / "build" / "aarch64"
SYSTEM = FOLDER / "root"
COMPILER = "aarch64-linux-gnu-gcc"
PACKAGES = [ROOT / name for name in ("runtime", "proto", "analysis", "agent", "cli")]

_ELF_MACHINE = (183).to_bytes(2, "little")
_INIT = """#!/bin/busybox sh
/bin/busybox --install -s /sbin
mkdir -p /proc /sys /tmp
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
export PATH=/bin:/sbin PYTHONPATH={packages}
cd /work
{script}
echo RESULT; base64 result; echo END
poweroff -f
"""


def needs(*programs):
    """Marks a file's tests."""
    missing = [program for program in programs if not shutil.which(program)]
    missing += [] if (FOLDER / "ready").exists() else ["a run of scripts/aarch64-root"]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def compile_packages():
    """Here, since it takes far longer under emulation."""
    for package in PACKAGES:
        compileall.compile_dir(package, quiet=1)


def emulator(files=SYSTEM):
    """Goes before a program. The program sees what is under `files` in place of this machine's own."""
    return ["qemu-aarch64", "-cpu", "cortex-a57", "-L", files]


def needs_emulator(program):
    return program.read_bytes()[18:20] == _ELF_MACHINE and platform.machine() != "aarch64"


def boot(folder, script):
    """Run a shell script under an arm64 kernel, among the files of `folder`/work. Returns its file `result`.

    The machine has no disk and no network. Its clock counts instructions, so load here does not affect it.
    """
    compile_packages()
    init = folder / "init"
    init.write_text(_INIT.format(script=script, packages=":".join(f"/{p.name}" for p in PACKAGES)))
    init.chmod(0o755)
    with (folder / "initrd").open("wb") as initrd:
        for base, names in ((SYSTEM, ["."]), (ROOT, [p.name for p in PACKAGES]), (folder, ["init", "work"])):
            pack = 'find "$@" | cpio --quiet --create --format newc'
            subprocess.run(["sh", "-c", pack, "-", *names], cwd=base, stdout=initrd, check=True)
    command = [
        *("qemu-system-aarch64", "-machine", "virt", "-m", "1024", "-nodefaults", "-no-reboot"),
        *("-cpu", "max,sve=off,sme=off,pauth-impdef=on", "-icount", "shift=0,sleep=off"),
        *("-kernel", FOLDER / "kernel", "-initrd", folder / "initrd", "-display", "none", "-serial", "stdio"),
        *("-append", "quiet panic=-1 cryptomgr.notests"),
    ]
    console = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True).stdout
    (folder / "initrd").unlink()
    said, _, result = console.partition("RESULT\n")
    print(said)  # pytest shows it when a test fails
    assert result.partition("END\n")[1], console
    return base64.b64decode(result.partition("END\n")[0])
