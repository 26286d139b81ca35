"""Detectors that cost what the real ones do and always find the fixed scene.

Random weights find nothing worth guiding, so each network is run and its answer is then replaced.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file
from torchvision.models.detection import maskrcnn_resnet50_fpn_v2

from hoifast.perception.maskrcnn import MaskRCNN
from hoifast.perception.pose import PoseModel
from tests.benchmarks.workload import ON_GPU
from tests.support.compare import DEVICE
from tests.support.scenes import FixedDetector, fixed_instances

DETECTIONS = 5  # an image: each gets a mask
OwnMaskRCNN = partial(MaskRCNN, fast=ON_GPU)  # as a pipeline loads it


class StockMaskRCNN:
    """torchvision's own forward pass, and the masks of its sure detections on the host."""

    def __init__(self, device, weights):
        self.model = maskrcnn_resnet50_fpn_v2(weights=None, weights_backbone=None)
        self.model.load_state_dict(load_file(weights))
        self.model.to(device).eval()

    @torch.no_grad()
    def __call__(self, images):
        found = self.model(list(images / 255))
        return [(each["masks"][each["scores"] >= 0.5] > 0.5).cpu() for each in found]


class CountedDetector(FixedDetector):
    def __init__(self, kind, workload):
        self.network = kind(DEVICE, workload.detector)
        self.leaves_joints = workload.pose_model is not None
        model = self.network.model
        model.roi_heads.detections_per_img = DETECTIONS
        if not workload.full:  # at 800 px and 1,000 proposals it would outweigh a small U-Net's whole run
            model.transform.min_size = (128,)
            model.rpn._post_nms_top_n["testing"] = 10

    def __call__(self, images):
        assert [len(found) for found in self.network(images)] == [DETECTIONS] * len(images)
        scenes = super().__call__(images)
        if self.leaves_joints:
            return [[replace(instance, joints=None) for instance in scene] for scene in scenes]
        return scenes


class CountedPose(PoseModel):
    def __call__(self, images, boxes):
        super().__call__(images, boxes)
        return np.stack([fixed_instances(*image.shape[:2])[0].joints for image in images])


def hand_over(pipeline, detector):
    """A pipeline offers the Mask R-CNN that it loads to its engine. This one was given to it."""
    if not ON_GPU:
        detector.network.offer_to(pipeline.models.primary.engine.backend.convert)


def counted(workload, kind=OwnMaskRCNN):
    """The `detector` and `pose_model` arguments of `Pipeline.load` and of `Perceiver`."""
    return {
        "detector": CountedDetector(kind, workload),
        "pose_model": workload.pose_model and CountedPose.load(workload.pose_model, DEVICE),
    }


def assert_fully_guided(result, rounds, steps=None):
    """Every round ran, with both guidance terms at every step, or at the first `steps`."""
    assert len(result.rounds) == 1 + rounds
    for entry in result.rounds[1:]:
        assert entry.masks.shape[:2] == (result.request.steps, 2)
        assert entry.masks[:steps].any((2, 3)).all()
