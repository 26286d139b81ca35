"""Top-down pose estimation with RTMPose, or any other SimCC network, as mmpose does it."""

import hashlib
import io
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Self

import cv2
import numpy as np
import torch
from huggingface_hub import constants, hf_hub_url
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from hoifast.errors import HoifastError, InputError, Option
from hoifast.perception.downloads import fetch_once
from hoifast.perception.onnx_network import OnnxNetwork
from hoifast.perception.parts import PARTS, Part
from hoifast.presets import PoseCalibration
from hoifast_engines.storage import cache_dir

EXPORTS = "https://download.openmmlab.com/mmpose/v1/projects"
MIRROR = "Tau-J/RTMPose"  # on the hub, with the same paths
BOX_PADDING = 1.25
MEAN = torch.tensor([123.675, 116.28, 103.53]).view(3, 1, 1)  # RGB
DEVIATION = torch.tensor([58.395, 57.12, 57.375]).view(3, 1, 1)

# Crops, float32 [N, 3, H, W] on the host -> simcc_x [N, K, bins across], simcc_y [N, K, bins down].
PoseNetwork = Callable[[Tensor], tuple[Tensor, ...]]
# Given a file, its network, a crop's shape and its fixed N if any, returns a network that may be faster.
Adopt = Callable[[Path, PoseNetwork, tuple[int, ...], int | None], PoseNetwork]


def crop_windows(boxes: ArrayLike, size: tuple[int, int]) -> NDArray[np.float64]:
    """Boxes [N, 4] (x1, y1, x2, y2) -> the regions [N, 4] (x, y, width, height) that their crops show.

    Each box is enlarged about its centre, then widened or heightened to the aspect of `size` (H, W).
    """
    corners = np.asarray(boxes, np.float64).reshape(-1, 2, 2)
    sides = np.maximum(corners[:, 1] - corners[:, 0], 1)  # a box with no area still gives a crop
    extents = (BOX_PADDING * sides / size[::-1]).max(axis=1, keepdims=True) * size[::-1]
    return np.hstack([corners.mean(axis=1) - extents / 2, extents])


def crop(image: NDArray[np.uint8], window: NDArray[np.float64], size: tuple[int, int]) -> Tensor:
    """One window of an RGB image [H, W, 3], as the network's normalised input [3, *size]."""
    x, y, width, _ = window
    zoom = size[1] / width
    warp = zoom * np.array([[1, 0, -x], [0, 1, -y]])
    pixels = cv2.warpAffine(image, warp, size[::-1], flags=cv2.INTER_LINEAR)
    return (torch.from_numpy(pixels).permute(2, 0, 1).contiguous() - MEAN) / DEVIATION


def decode(simcc_x: Tensor, simcc_y: Tensor, windows: NDArray[np.float64]) -> NDArray[np.float64]:
    """Joints [N, K, 3]: x and y in the image's pixels, and the smaller of the two peaks as confidence."""
    peaks = torch.stack([*simcc_x.float().max(-1), *simcc_y.float().max(-1)], dim=-1).numpy(force=True)
    confidence = peaks[..., 0::2].min(axis=-1, keepdims=True)
    bins = np.where(confidence > 0, peaks[..., 1::2], -1)  # mmpose parks a joint with no peak at the corner
    fractions = bins / (simcc_x.shape[-1], simcc_y.shape[-1])
    return np.concatenate([windows[:, None, :2] + fractions * windows[:, None, 2:], confidence], axis=-1)


class PoseModel:
    """Finds the joints in given boxes. `size` is the network's input (H, W)."""

    def __init__(
        self, network: PoseNetwork, size: tuple[int, int], calibration: PoseCalibration | None = None
    ) -> None:
        self.network, self.size, self.calibration = network, size, calibration

    @classmethod
    def load(
        cls,
        path: Path | None = None,
        device: torch.device | str = "cpu",
        part: Part = PARTS["body"],
        adopt: Adopt | None = None,
    ) -> Self:
        """From an ONNX export; by default RTMPose-m, which is downloaded on first use."""
        path = path or fetch_model(part)
        network = OnnxNetwork(path, device)
        height, width = network.size
        match network.output_shapes():
            case [(1, joints_x, across), (1, joints_y, down)] if (
                joints_x == joints_y == part.joints and across * height == down * width
            ):
                run = adopt(path, network, (3, height, width), network.batch) if adopt else network
                return cls(run, network.size, PoseCalibration.beside(path))
            case shapes:
                raise InputError(
                    f"{path} is not a SimCC model of {part.joints} joints: its outputs should be "
                    f"[N, {part.joints}, {2 * width}] and [N, {part.joints}, {2 * height}], not {shapes}. "
                    "Give an RTMPose export as ",
                    Option(part.option),
                    ".",
                    field=part.option,
                )

    def __call__(self, images: Sequence[NDArray[np.uint8]], boxes: ArrayLike) -> NDArray[np.float64]:
        """Joints [N, K, 3] in one run. Subject i is in `boxes[i]` of the RGB `images[i]`."""
        windows = crop_windows(boxes, self.size)
        crops = [crop(image, window, self.size) for image, window in zip(images, windows, strict=True)]
        simcc_x, simcc_y = self.network(torch.stack(crops))
        joints = decode(simcc_x, simcc_y, windows)
        if not np.isfinite(joints).all():
            raise HoifastError(
                "The pose model gave NaN or infinity. Give another ", Option("pose_model"), "."
            )
        return joints


def fetch_model(part: Part) -> Path:
    archive = f"rtmposev1/onnx_sdk/{part.export}.zip"
    urls = [f"{EXPORTS}/{archive}", *([] if constants.HF_HUB_OFFLINE else [hf_hub_url(MIRROR, archive)])]

    def checked(download: bytes) -> bytes:
        if hashlib.sha256(model := _onnx_in_zip(download)).hexdigest() != part.sha256:
            raise ValueError("its checksum is wrong")
        return model

    return fetch_once(urls, cache_dir() / "pose" / f"{part.export}.onnx", checked, option=part.option)


def _onnx_in_zip(download: bytes) -> bytes:
    try:
        with zipfile.ZipFile(io.BytesIO(download)) as archive:
            for name in archive.namelist():
                if PurePosixPath(name).name == "end2end.onnx":
                    return archive.read(name)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"the archive is damaged: {error}") from error
    raise ValueError("the archive holds no end2end.onnx")
