"""What is in a picture: people, their joints, objects, contacts and the quality score."""

# Here, so that naming them does not import torch.
DEFAULT_CLIP = "laion/CLIP-ViT-H-14-laion2B-s32B-b79K"
DEFAULT_SCORER = "google/siglip-base-patch16-224"
