"""Finds checkpoints and reads them into diffusers' and transformers' networks."""
