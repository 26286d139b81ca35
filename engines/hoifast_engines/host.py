"""Gives back what the C runtime keeps idle. torch is not imported, so a server can listen before it loads."""

import ctypes
import platform


def trim_heap() -> None:
    """Mixed sizes leave holes in glibc's heap that it never gives back unasked."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def release_thread_team() -> None:
    """Ends the calling thread's idle OpenMP threads. Its next parallel operation starts them again.

    Beside a second team, GNU OpenMP has more threads than cores and stops spinning, which makes a small
    network take 2.5 times as long.
    """
    if pause := getattr(ctypes.pythonapi, "omp_pause_resource_all", None):
        pause(1)  # omp_pause_soft
