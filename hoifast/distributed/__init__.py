"""Runs long jobs in chunks, on threads or on a Ray cluster. `workers.parallel_map` is the entry point."""

RUNNING_CHUNKS = 2  # in one worker: while one is read, detected or encoded, the other keeps the GPU busy
PENDING_CHUNKS = 2 * RUNNING_CHUNKS  # handed out for each worker, and not yet handed back
