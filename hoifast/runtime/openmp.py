"""Keeps two threads' OpenMP teams from slowing each other."""

import ctypes


def release_thread_team() -> None:
    """Ends the calling thread's idle OpenMP threads. Its next parallel operation starts them again.

    Beside a second team, GNU OpenMP has more threads than cores and stops spinning, which makes a small
    network take 2.5 times as long.
    """
    if pause := getattr(ctypes.pythonapi, "omp_pause_resource_all", None):
        pause(1)  # omp_pause_soft
