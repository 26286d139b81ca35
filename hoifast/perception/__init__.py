"""What is in a picture: people, their joints, objects, contacts and the quality score."""

DEFAULT_SCORER = "google/siglip-base-patch16-224"  # here, so that naming it does not import torch
