"""The filter's detectors: any that transformers can load, or an ONNX segmenter such as mini's."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

from hoifast.data.categories import object_key
from hoifast.errors import HoifastError, Option
from hoifast.loading.pretrained import load_pretrained
from hoifast.perception.segmenter import Segmenter
from hoifast.runtime.failures import explained_failures
from hoifast.synthesis.labels import Detection, intersection
from hoifast_engines.errors import one_line

_Found = tuple[str, float, Sequence[float]]  # a label, a score and a box
Query = tuple[Image.Image, str, float]  # where to look, for what, and the least score
BATCH = 8


class BoxDetector:
    """Finds a named kind of thing in an image. Threads may share it."""

    names: set[str] | None = None  # None: it takes any name as text

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def knows(self, name: str) -> bool:
        return self.names is None or object_key(name) in self.names

    def __call__(self, queries: Sequence[Query]) -> list[list[Detection]]:
        """Only images of one size share a batch, because padding changes what a detector finds."""
        # With fixed classes, one pass over an image answers all its queries.
        passes = [(id(image), name if self.names is None else None) for image, name, _ in queries]
        by_size = defaultdict(list)
        found: dict[tuple[int, str | None], list[_Found]] = {}
        for key, query in dict(zip(passes, queries, strict=True)).items():
            by_size[query[0].size].append((key, query))
        least = min((score for _, _, score in queries), default=0)
        for alike in by_size.values():
            for start in range(0, len(alike), BATCH):
                keys, batch = zip(*alike[start : start + BATCH], strict=True)
                with self._lock, torch.inference_mode(), explained_failures():
                    found.update(zip(keys, self._detect(batch, least), strict=True))
        return [_matching(found[key], *query) for key, query in zip(passes, queries, strict=True)]

    def _detect(self, queries: Sequence[Query], least_score: float) -> list[list[_Found]]:
        raise NotImplementedError


class SegmenterDetector(BoxDetector):
    def __init__(self, path: Path, device: torch.device) -> None:
        super().__init__()
        self.segmenter = Segmenter(path, device)
        self.names = set(map(object_key, self.segmenter.labels))

    def _detect(self, queries: Sequence[Query], least_score: float) -> list[list[_Found]]:
        found = self.segmenter(torch.stack([pil_to_tensor(image) for image, _, _ in queries]))
        return [[(each.label, each.score, each.box) for each in instances] for instances in found]


class TransformersDetector(BoxDetector):
    """A detector with fixed classes, such as DETR, or one that takes a text, such as Grounding DINO."""

    def __init__(self, name: str, device: torch.device, revision: str | None = None) -> None:
        super().__init__()
        try:
            config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
            by_text = type(config) in transformers.MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING
            kind = getattr(transformers, f"AutoModelFor{'ZeroShot' * by_text}ObjectDetection")
            self.processor = transformers.AutoProcessor.from_pretrained(
                name, revision=revision, trust_remote_code=False
            )
            model = load_pretrained(kind, name, config=config, revision=revision)
        except Exception as error:  # the hub, the configs and a missing backbone library share no base class
            cause = f"cannot load the detector {name}: {one_line(error)}"
            wanted = " a folder with a transformers object detector in safetensors, or try "
            remedy = "give ", Option("detector"), wanted, Option("model", "mini")
            raise HoifastError(f"{cause}; ", *remedy, field="detector") from error
        with explained_failures():
            self.model = model.to(device)
        self.names = None if by_text else set(map(object_key, config.id2label.values()))
        # On a stream of its own it runs beside the sampling, and waits only for itself.
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def _detect(self, queries: Sequence[Query], least_score: float) -> list[list[_Found]]:
        images, names, _ = zip(*queries, strict=True)
        by_text = self.names is None
        text: dict[str, Any] = {"text": [[name] for name in names], "padding": True} if by_text else {}
        finish = getattr(self.processor, f"post_process_{'grounded_' * by_text}object_detection")
        with torch.cuda.stream(self.stream):
            inputs = self.processor(images=list(images), return_tensors="pt", **text).to(self.model.device)
            sizes = [image.size[::-1] for image in images]
            found = finish(self.model(**inputs), threshold=least_score - 1e-6, target_sizes=sizes)
            answers, classes = [], self.model.config.id2label
            for name, each in zip(names, found, strict=True):
                scores, boxes = each["scores"].tolist(), each["boxes"].tolist()
                labels = (
                    [name] * len(boxes) if by_text else [classes.get(k, "") for k in each["labels"].tolist()]
                )
                answers.append(list(zip(labels, scores, boxes, strict=True)))
        return answers


def load_detector(name: str, device: torch.device, revision: str | None = None) -> BoxDetector:
    if name.endswith(".onnx"):
        return SegmenterDetector(Path(name), device)
    return TransformersDetector(name, device, revision)


def _matching(found: Sequence[_Found], image: Image.Image, name: str, least_score: float) -> list[Detection]:
    return [
        Detection(score, intersection((round(x1), round(y1), round(x2), round(y2)), (0, 0, *image.size)))
        for label, score, (x1, y1, x2, y2) in found
        if object_key(label) == object_key(name) and score >= least_score
    ]
