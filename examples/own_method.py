"""A guidance term and a critic from outside hoifast, compared with the paper's method on the same drafts.

hoifast sample --model mini -o compared -n 4 --method plain,pibg,examples/own_method.py
hoifast evaluate compared --model mini
"""

import numpy as np
import torch
from PIL import ImageFilter

from hoifast import Method, Region


def reward_guide(scene, masks):
    """Called once a round, with what the draft shows and PIBG's masks [steps, 2, h, w]."""
    weak = masks.any(1)[..., None]

    def term(step):
        """Reward guidance: moves x̂₀ up the gradient of its sharpness, where the draft was weak."""
        clean = ((step.latent - step.noise * step.conditional) / step.signal).requires_grad_()
        with torch.enable_grad():
            reward = clean.diff(dim=0).abs().sum() + clean.diff(dim=1).abs().sum()
        (slope,) = torch.autograd.grad(reward, clean)
        return -0.02 * step.noise * slope * weak[step.index]  # it is added to ε

    return term


class SharpnessCritic:
    def regions(self, picture):
        width, height = picture.size
        return [Region("middle", (width / 4, height / 4, 3 * width / 4, 3 * height / 4))]

    def judge(self, region, before, candidates):
        def sharpness(picture):
            return np.mean(picture.crop(region.box).filter(ImageFilter.FIND_EDGES))

        return [sharpness(each) - sharpness(before) for each in candidates]


# With PIBG's own scales at 0, the round has this term alone.
reward = Method("reward", round=1, guide=reward_guide, guidance={"pose_scale": 0, "interaction_scale": 0})
sharpest = Method("sharpest", repair="resample", critic=SharpnessCritic())
