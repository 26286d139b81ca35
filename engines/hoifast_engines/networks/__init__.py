"""Stable Diffusion's networks, lowered once from diffusers' modules and written against `Operations`.

Maps are NHWC, and no layer adds its own bias. Each leaves out a constant per-channel vector, its `carry`,
which lowering hands to whatever reads the result: a norm adds it for free, and a linear layer folds it into
its own carry. Only a padded convolution needs it really added.
"""
