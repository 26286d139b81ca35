"""The default detector: torchvision's Mask R-CNN R50-FPN v2, trained on COCO."""

import hashlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection import roi_heads
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.transform import resize_boxes

from hoifast.errors import HoifastError, InputError, Option
from hoifast.perception.downloads import fetch_once
from hoifast.perception.half_precision import HalfPrecision
from hoifast.perception.instances import Instance

COCO = detection.MaskRCNN_ResNet50_FPN_V2_Weights.COCO_V1
LABELS: list[str] = COCO.meta["categories"]  # by COCO's category id; HICO-DET uses the same names
FAST_PROPOSALS = 300  # as in the Faster R-CNN paper. torchvision's 1,000 are half of the arithmetic
Convert = Callable[[str, nn.Module, Any], nn.Module]  # an engine's `Backend.convert`


class MaskRCNN:
    """A `Detector`. `weights` is a state dict of the R50-FPN v2 network; by default COCO's is downloaded.

    Instead of weights, `model` may be any torchvision Mask R-CNN with COCO's categories.
    `fast` is for a GPU: the convolutions run in fp16, and fewer proposals are classified. Boxes stay in fp32.
    """

    def __init__(
        self,
        device: torch.device | str,
        weights: Path | None = None,
        *,
        min_score: float = 0.5,
        model: detection.MaskRCNN | None = None,
        fast: bool = False,
    ) -> None:
        if model is None:
            model = _load(Path(weights or fetch_weights()))
        self.device = torch.device(device)
        model = model.float().eval()
        if fast:
            heads = model.roi_heads
            model.backbone, model.rpn.head, heads.box_head, heads.mask_head = map(
                HalfPrecision, (model.backbone, model.rpn.head, heads.box_head, heads.mask_head)
            )
            model.rpn._post_nms_top_n["testing"] = min(model.rpn.post_nms_top_n(), FAST_PROPOSALS)
        self.model = model.to(self.device)
        self.min_score = min_score

    @torch.no_grad()
    def offer_to(self, convert: Convert) -> None:
        """Lets an engine on the CPU take over the parts that have nearly all of the arithmetic."""
        model, heads, generator = self.model, self.model.roi_heads, torch.Generator().manual_seed(0)
        model.to(memory_format=torch.channels_last)  # in which PyTorch's own kernels are faster too
        pictures = torch.randn(2, 3, 64, 96, generator=generator)
        features = list(model.backbone(pictures).values())
        crops = torch.randn(2, features[0].shape[1], *heads.box_roi_pool.output_size, generator=generator)
        model.backbone = convert("Mask R-CNN backbone", model.backbone, pictures)
        model.rpn.head = convert("Mask R-CNN proposal head", model.rpn.head, features)
        heads.box_head = convert("Mask R-CNN box head", heads.box_head, crops)

    @torch.inference_mode()
    def __call__(self, images: Tensor, min_score: float | None = None) -> list[list[Instance]]:
        """torchvision's forward pass, except that weak boxes get no mask and that the host pastes the masks.

        Pasting on a GPU waits for it several times an instance, and leaves whole images to transfer.
        """
        min_score = self.min_score if min_score is None else min_score
        model, heads = self.model, self.model.roi_heads
        batch, _ = model.transform(images.to(self.device) / 255)
        sizes = batch.image_sizes
        features = model.backbone(batch.tensors)
        proposals, _ = model.rpn(batch, features)

        logits, offsets = heads.box_predictor(heads.box_head(heads.box_roi_pool(features, proposals, sizes)))
        boxes, scores, labels = heads.postprocess_detections(logits, offsets, proposals, sizes)
        # torchvision drops a box that is NaN, so an overflow would look like an empty picture.
        finite = torch.stack([each.sum() for each in (*features.values(), logits)]).isfinite().all()
        *counts, sound = torch.stack(
            [*((each >= min_score).sum() for each in scores), finite.long()]
        ).tolist()
        if not sound:
            remedy = Option("dtype", "fp32"), ", or another ", Option("detector")
            raise HoifastError("Mask R-CNN gave NaN or infinity: use ", *remedy)
        boxes, scores, labels = (
            [each[:count] for each, count in zip(column, counts, strict=True)]  # they come best first
            for column in (boxes, scores, labels)
        )
        logits = heads.mask_predictor(heads.mask_head(heads.mask_roi_pool(features, boxes, sizes)))
        masks = torch.cat(roi_heads.maskrcnn_inference(logits, labels))  # [n, 1, 28, 28]

        # One transfer, a row an instance: label, score, box, mask.
        columns = (torch.cat(labels), torch.cat(scores), torch.cat(boxes), masks.flatten(1))
        table = torch.column_stack(columns).cpu()
        size = (images.shape[-2], images.shape[-1])
        table[:, 2:6] = resize_boxes(table[:, 2:6], sizes[0], size)
        return [[_instance(row, masks.shape[-1], size) for row in rows] for rows in table.split(counts)]


def _instance(row: Tensor, side: int, size: tuple[int, int]) -> Instance:
    label, score, x1, y1, x2, y2 = row[:6].tolist()
    mask = _paste(row[6:].view(side, side), row[2:6], size)
    return Instance(LABELS[int(label)], score, (x1, y1, x2, y2), mask)


def _paste(probabilities: Tensor, box: Tensor, size: tuple[int, int]) -> NDArray[np.bool_]:
    """torchvision's `paste_masks_in_image` > 0.5, at a cost that grows with the box and not the image."""
    padded, scale = roi_heads.expand_masks(probabilities, padding=1)
    x1, y1, x2, y2 = roi_heads.expand_boxes(box[None], scale)[0].long().tolist()
    left, top = max(x1, 0), max(y1, 0)
    mask = np.zeros(size, bool)
    window = mask[top : y2 + 1, left : x2 + 1]
    shifted = (x1 - left, y1 - top, x2 - left, y2 - top)
    window[:] = roi_heads.paste_mask_in_image(padded, shifted, *window.shape).numpy() > 0.5
    return mask


def fetch_weights(url: str = COCO.url, option: str = "detector") -> Path:
    """Shares torch.hub's cache. Its own downloader writes to stdout and has no time limit."""
    name = PurePosixPath(url)

    def checked(download: bytes) -> bytes:
        # torch.hub's convention: the file's name ends with the start of its SHA-256.
        if not hashlib.sha256(download).hexdigest().startswith(name.stem.rpartition("-")[2]):
            raise ValueError("its checksum is wrong")
        return download

    return fetch_once([url], Path(torch.hub.get_dir(), "checkpoints", name.name), checked, option=option)


def _load(path: Path) -> detection.MaskRCNN:
    with torch.device("meta"):  # nothing is allocated or initialised
        model = detection.maskrcnn_resnet50_fpn_v2()
    anchors = model.rpn.anchor_generator  # its tensors are not in the state dict
    model.rpn.anchor_generator = AnchorGenerator(anchors.sizes, anchors.aspect_ratios)
    try:
        if path.suffix.lower() == ".safetensors":
            state = safetensors.torch.load_file(path, backend="pread")  # so that each part can be freed
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
        model.load_state_dict(state, assign=True)
    except Exception as error:  # unpickling a foreign file can raise nearly anything
        raise InputError(
            f"{path} is not a state dict of torchvision's maskrcnn_resnet50_fpn_v2 ({type(error).__name__}). "
            "Give one, or an ONNX segmenter, as ",
            Option("detector"),
            ".",
            field="detector",
        ) from error
    return model
