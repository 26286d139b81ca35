"""Makes labelled training images for rare interactions. `run.synthesize` is the entry point."""
