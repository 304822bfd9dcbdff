"""Turns copied stacks into function names. Its arguments are pids, and its input is a socket of samples.

It parses binaries that the program's owner chose, so it gives up root as soon as it has opened them. A copied
stack holds the program's data, so none is stored. When the input ends, it prints an `Unwound` as JSON.
"""

import bisect
import os
import socket
import struct
import sys
from collections.abc import Iterator
from functools import cache

import msgspec

from warpwatch_agent.children.rights import become
from warpwatch_agent.children.watch import libdw
from warpwatch_agent.children.watch.binaries import Binary, Symbols, loaded_binaries
from warpwatch_agent.children.watch.native_stacks import MAX_MESSAGE_BYTES, MESSAGE_HEAD, Unwound
from warpwatch_agent.children.watch.perf_events import ARCHITECTURE, REGISTERS
from warpwatch_analysis.profiles.demangling import demangled
from warpwatch_analysis.profiles.trace.call_tree import Call
from warpwatch_analysis.profiles.trace.ownership import native_call

_NOBODY = 65534
_MAX_FRAMES = 96
_SP, _PC = (ARCHITECTURE.dwarf_numbers[position] for position in (ARCHITECTURE.sp, ARCHITECTURE.pc))
_LINK_REGISTER = 30  # aarch64's; x86-64 has no register of this number
_FRAME_RECORD = struct.Struct("QQ")  # the address of the caller's record, and the return address
_symbols = cache(Symbols)


class _Process:
    def __init__(self, pid: int, descriptors: dict[tuple[str, int], int | None]) -> None:
        self._binaries = loaded_binaries(pid)
        self._starts = [binary.start for binary in self._binaries]
        self._descriptors = descriptors
        for binary in self._binaries:
            if descriptors.get((binary.path, binary.inode)) is None:
                descriptors[binary.path, binary.inode] = binary.open(pid)
        self._space = libdw.AddressSpace(_PC)
        self._calls: dict[int, tuple[Call, ...]] = {}

    def unwind(self, registers: dict[int, int], stack: bytes, eval_loop: range) -> tuple[Call, ...]:
        """Outermost first. It stops at Python's interpreter loop, since py-spy knows what lies beyond."""
        calls: list[Call] = []
        addresses: list[int] = []

        def visit(address: int) -> bool:
            addresses.append(address)
            calls.extend(self._calls_at(address))
            return address not in eval_loop and len(calls) < _MAX_FRAMES

        self._space.unwind(registers, registers[_SP], stack, visit)
        if registers.get(_LINK_REGISTER) == 0 and len(addresses) == 1:
            for address in _frame_records(registers[_SP], stack):
                if not (self._calls_at(address) and visit(address)):
                    break
        return tuple(reversed(calls))

    def _calls_at(self, address: int) -> tuple[Call, ...]:
        if address not in self._calls:
            row = bisect.bisect_right(self._starts, address) - 1
            inside = row >= 0 and address < self._binaries[row].end
            self._calls[address] = self._describe(self._binaries[row], address) if inside else ()
        return self._calls[address]

    def _describe(self, binary: Binary, address: int) -> tuple[Call, ...]:
        """More than one call where functions were inlined."""
        if (descriptor := self._descriptors[binary.path, binary.inode]) is None:
            return (native_call("", _text(binary.path)),)
        self._space.add(binary, descriptor)
        symbol = _symbols(descriptor).function_at(address, binary)
        plain = native_call(demangled(symbol), _text(binary.path))
        # A library's lines are of no use to the user, and its debugging information can be huge.
        if native_call("", binary.path).library:
            return (plain,)
        return tuple(
            native_call(demangled(inlined or symbol), _text(binary.path), _text(source), line)
            for inlined, source, line in self._space.source_of(binary, address)
        ) or (plain,)


def _frame_records(sp: int, stack: bytes) -> Iterator[int]:
    """The calls that led to a thread's wait in a function with no frame, such as `ioctl` or `syscall`.

    On aarch64 that function's caller is only in the link register, which is unknown if the thread blocked
    unseen. GCC usually puts the caller's frame record at the stack pointer, and that leads to the others.
    """
    offset = 0
    while offset <= len(stack) - _FRAME_RECORD.size:
        outer, return_address = _FRAME_RECORD.unpack_from(stack, offset)
        if outer and (outer <= sp + offset or outer % 8):
            return
        yield (return_address & libdw.ADDRESS_MASK) - 1
        offset = outer - sp if outer else len(stack)


def _text(path: str) -> str:
    return os.fsencode(path).decode(errors="replace")


def main() -> None:
    descriptors: dict[tuple[str, int], int | None] = {}
    processes = {int(pid): _Process(int(pid), descriptors) for pid in sys.argv[1:]}
    become(_NOBODY, _NOBODY, with_groups=False)
    print(flush=True)
    stacks: dict[tuple[Call, ...], int] = {}
    samples = []
    with socket.socket(fileno=0) as connection:
        while message := connection.recv(MAX_MESSAGE_BYTES):
            pid, tid, time_ns, blocked, *eval_loop = MESSAGE_HEAD.unpack_from(message)
            values = struct.unpack_from(REGISTERS.format, message, MESSAGE_HEAD.size)
            registers = dict(zip(ARCHITECTURE.dwarf_numbers, values, strict=True))
            stack = processes[pid].unwind(
                registers, message[MESSAGE_HEAD.size + REGISTERS.size :], range(*eval_loop)
            )
            samples.append((pid, tid, time_ns, blocked, stacks.setdefault(stack, len(stacks))))
    sys.stdout.buffer.write(msgspec.json.encode(Unwound(list(stacks), samples)))


if __name__ == "__main__":
    main()
