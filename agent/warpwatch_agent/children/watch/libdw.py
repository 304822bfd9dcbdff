"""elfutils' libdw, which unwinds a copied stack and reads a binary's debugging information."""

import ctypes
import os
import struct
from collections.abc import Callable, Iterator, Mapping
from ctypes import CFUNCTYPE, POINTER, byref, c_bool, c_char_p, c_int, c_uint64, c_void_p
from typing import Any

import pystack._pystack

from warpwatch_agent.children.watch.binaries import Binary

# A symbol is looked up in a library's dependencies too, so this reaches the elfutils that pystack links.
_library = ctypes.CDLL(pystack._pystack.__file__)
_Die = c_uint64 * 4
_ATTRIBUTE = (c_uint64 * 4)()  # where libdw puts an attribute that it is asked for
_TAG_INLINED, _TAG_SUBPROGRAM = 0x1D, 0x2E
_AT_CALL_FILE, _AT_CALL_LINE, _AT_LINKAGE_NAME = 0x58, 0x59, 0x6E
_CONTINUE, _STOP = 0, 1
_WORD = struct.Struct("Q")
# aarch64 keeps a signature in the high bits of a return address (pointer authentication), and libdw finds no
# code at such an address. The first thread's stack is at the top of the address space, so it gives the width.
ADDRESS_MASK = (1 << c_uint64.in_dll(ctypes.CDLL(None), "__libc_stack_end").value.bit_length()) - 1


def _bind(name: str, result: Any, *arguments: Any) -> Any:
    return CFUNCTYPE(result, *arguments)((name, _library))


_P = c_void_p
_begin = _bind("dwfl_begin", _P, _P)
_report_elf = _bind("dwfl_report_elf", _P, _P, c_char_p, c_char_p, c_int, c_uint64, c_bool)
_attach_state = _bind("dwfl_attach_state", c_bool, _P, _P, c_int, _P, _P)
_set_registers = _bind("dwfl_thread_state_registers", c_bool, _P, c_int, c_int, _P)
_set_pc = _bind("dwfl_thread_state_register_pc", None, _P, c_uint64)
_thread_frames = _bind("dwfl_getthread_frames", c_int, _P, c_int, _P, _P)
_frame_pc = _bind("dwfl_frame_pc", c_bool, _P, _P, _P)
_source_line = _bind("dwfl_module_getsrc", _P, _P, c_uint64)
_line_info = _bind("dwfl_lineinfo", c_char_p, _P, _P, _P, _P, _P, _P)
_unit_at = _bind("dwfl_module_addrdie", _P, _P, c_uint64, _P)
_scopes_at = _bind("dwarf_getscopes", c_int, _P, c_uint64, _P)
_scopes_around = _bind("dwarf_getscopes_die", c_int, _P, _P)
_tag = _bind("dwarf_tag", c_int, _P)
_die_name = _bind("dwarf_diename", c_char_p, _P)
_attribute = _bind("dwarf_attr_integrate", _P, _P, c_int, _P)
_as_text = _bind("dwarf_formstring", c_char_p, _P)
_as_number = _bind("dwarf_formudata", c_int, _P, _P)
_source_files = _bind("dwarf_getsrcfiles", c_int, _P, _P, _P)
_file_name = _bind("dwarf_filesrc", c_char_p, _P, c_uint64, _P, _P)

# Only the files that are handed over are read: no separate debugging files, and no debuginfod server.
_find_nothing = CFUNCTYPE(c_int)(lambda: -1)
_FINDERS = (c_void_p * 4)(*[ctypes.cast(_find_nothing, c_void_p)] * 2)


class AddressSpace:
    """One process's binaries. Nothing is freed, since the unwinder lives for a single capture."""

    def __init__(self, pc_register: int) -> None:
        self._dwfl = _begin(_FINDERS)
        self._pc_register = pc_register
        self._modules: dict[Binary, int | None] = {}
        self._attached = False
        self._callbacks = (
            CFUNCTYPE(c_int)(lambda: 0),  # next_thread
            CFUNCTYPE(c_bool)(lambda: True),  # get_thread
            CFUNCTYPE(c_bool, _P, c_uint64, POINTER(c_uint64))(self._read_word),
            CFUNCTYPE(c_bool, _P)(self._start_thread),
        )
        self._table = (c_void_p * 6)(*(ctypes.cast(callback, c_void_p) for callback in self._callbacks))
        self._on_frame = CFUNCTYPE(c_int, _P)(self._visit_frame)

    def add(self, binary: Binary, descriptor: int) -> None:
        if binary not in self._modules:
            name = os.fsencode(binary.path)
            self._modules[binary] = _report_elf(
                self._dwfl, name, name, os.dup(descriptor), binary.start, False
            )
            self._attached = self._attached or _attach_state(self._dwfl, None, 1, self._table, None)

    def unwind(
        self, registers: Mapping[int, int], sp: int, stack: bytes, visit: Callable[[int], bool]
    ) -> None:
        """Call `visit` with each frame's address, innermost first, until it returns False.

        `registers` are by their DWARF numbers. `visit` must `add` the address's binary to get further.
        """
        self._registers, self._sp, self._stack, self._visit = registers, sp, stack, visit
        self._is_innermost = True
        if visit(registers[self._pc_register]):
            _thread_frames(self._dwfl, 1, self._on_frame, None)

    def source_of(self, binary: Binary, address: int) -> Iterator[tuple[bytes, str, int]]:
        """The function, file and line at an address, and then those of the functions it is inlined in."""
        module, line, bias = self._modules.get(binary), c_int(), c_uint64()
        if not (module and (row := _source_line(module, address))):
            return
        path = _line_info(row, None, byref(line), None, None, None) or b""
        unit, scopes, files = _unit_at(module, address, byref(bias)), POINTER(_Die)(), c_void_p()
        found = unit and _scopes_at(unit, address - bias.value, byref(scopes)) > 0
        number = line.value
        _source_files(unit, byref(files), None)
        for index in range(_scopes_around(scopes[0], byref(scopes)) if found else 0):
            die = scopes[index]
            if _tag(die) == _TAG_SUBPROGRAM:
                break
            if _tag(die) == _TAG_INLINED:
                name = _as_text(_attribute(die, _AT_LINKAGE_NAME, _ATTRIBUTE)) or _die_name(die) or b""
                yield name, os.fsdecode(path), number
                path = _file_name(files, _number(die, _AT_CALL_FILE), None, None) or b""
                number = _number(die, _AT_CALL_LINE)
        yield b"", os.fsdecode(path), number  # The symbol table has this function's name.

    def _start_thread(self, thread: int) -> bool:
        for number, value in self._registers.items():
            _set_registers(thread, number, 1, byref(c_uint64(value & ADDRESS_MASK)))
        _set_pc(thread, self._registers[self._pc_register])
        return True

    def _read_word(self, dwfl: int, address: int, result: Any) -> bool:
        if not 0 <= address - self._sp <= len(self._stack) - 8:
            return False
        result[0] = _WORD.unpack_from(self._stack, address - self._sp)[0] & ADDRESS_MASK
        return True

    def _visit_frame(self, frame: int) -> int:
        if self._is_innermost:
            self._is_innermost = False
            return _CONTINUE
        pc = c_uint64()
        # A return address lies just after its call, and may belong to the next line or function.
        return _CONTINUE if _frame_pc(frame, byref(pc), None) and self._visit(pc.value - 1) else _STOP


def _number(die: Any, attribute: int) -> int:
    value = c_uint64()
    _as_number(_attribute(die, attribute, _ATTRIBUTE), byref(value))
    return value.value
