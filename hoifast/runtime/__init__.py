"""Turns requests into jobs on loaded models, and runs all callers' jobs in one batch."""
