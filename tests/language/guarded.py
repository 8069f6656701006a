"""Arrays that lie against unmapped pages, so that a stray access ends the process."""

import ctypes
import mmap
import sys

import numpy as np


def guarded_bytes(size, at_end=True):
    page = mmap.PAGESIZE
    inner = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    if sys.platform != "win32":
        for offset in (0, page + inner):
            assert not ctypes.CDLL(None).mprotect(
                ctypes.c_void_p(memory.ctypes.data + offset), ctypes.c_size_t(page), 0
            )
    start = page + (inner - size if at_end else 0)
    return memory[start : start + size]


def guarded_copy(array, at_end=True):
    copy = guarded_bytes(array.nbytes, at_end).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
