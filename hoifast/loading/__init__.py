"""Finds checkpoints and reads them with diffusers and transformers."""
