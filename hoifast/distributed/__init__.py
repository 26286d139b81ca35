"""Runs long jobs in chunks, on threads or on a Ray cluster."""
