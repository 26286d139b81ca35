"""Gives freed memory back to the system."""

import ctypes
import platform


def trim_heap() -> None:
    """Mixed sizes leave holes in glibc's heap that it never gives back unasked."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
