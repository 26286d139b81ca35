"""What is in a picture: people, their joints, objects, contacts and the quality score."""

DEFAULT_CLIP = "laion/CLIP-ViT-H-14-laion2B-s32B-b79K"  # here, so that naming it does not import torch
