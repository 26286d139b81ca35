"""Runs long jobs in chunks, on threads or on a Ray cluster. `workers.parallel_map` is the entry point."""

AT_ONCE = 2  # chunks in one worker: while one is read, detected or encoded, the other keeps the GPU busy
AHEAD = 2 * AT_ONCE  # chunks handed out for each worker, and not yet handed back
