"""Answers a batch of `DetectScenes`, and keeps work for the host alone off the thread that feeds a GPU."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import accumulate, pairwise

import torch

from hoifast.methods.job import DetectScenes
from hoifast.perception.perceiver import Perceiver
from hoifast.perception.scene import Scene

DETECTION_PIXELS = 32 * 512 * 512  # in one call of the detector


def detect(
    perceiver: Perceiver, detections: Sequence[DetectScenes]
) -> list[list[Scene]] | list[Future[list[Scene]]]:
    """The scenes for each of `detections`, or futures of them. The detector always runs on this thread."""
    requests = [each.request for each in detections for _ in each.pictures]
    pictures = [picture for each in detections for picture in each.pictures]
    prompts, guidances = [each.prompt for each in requests], [each.guidance for each in requests]
    count = max(1, DETECTION_PIXELS // pictures[0][0].numel())
    found = [
        instances
        for part in (slice(first, first + count) for first in range(0, len(pictures), count))
        for instances in perceiver.find_instances(torch.stack(pictures[part]), guidances[part])
    ]
    spans = [slice(*ends) for ends in pairwise([0, *accumulate(len(each.pictures) for each in detections)])]
    if not perceiver.poses_leave_the_gpu_idle(guidances):
        scenes = perceiver.read_scenes(pictures, found, prompts, guidances)
        return [scenes[span] for span in spans]
    return [
        _in_thread(
            partial(perceiver.read_scenes, each.pictures.cpu(), found[span], prompts[span], guidances[span])
        )
        for each, span in zip(detections, spans, strict=True)
    ]


def _in_thread(read: Callable[[], list[Scene]]) -> Future[list[Scene]]:
    future = Future[list[Scene]]()

    def run() -> None:
        try:
            future.set_result(read())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="hoifast-pose").start()
    return future
