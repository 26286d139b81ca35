"""The `--explain` pictures."""
