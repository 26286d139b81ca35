"""HICO-DET's categories, and the annotation files that sampling, training and synthesis read."""
