"""The networks that turn an image into a vector. Each loads when it is first given one."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from hoifast import perception
from hoifast.boxes import Box
from hoifast.errors import InputError, Option
from hoifast.evaluation import geometry
from hoifast.evaluation.interactions import Interaction
from hoifast.imaging import reading
from hoifast.perception.encoders import ClipEncoder, DinoEncoder
from hoifast.perception.parts import is_animal
from hoifast.perception.perceiver import Perceiver
from hoifast.perception.verbs import Query, VerbScorer
from hoifast.presets import Guidance, PartName
from hoifast_engines.digests import digest_of, file_digest, source_digest, version

Vectors = Sequence[NDArray[np.float32]] | NDArray[np.float32]
LIBRARIES = "onnxruntime opencv-python-headless pillow torch torch-fidelity torchvision transformers"
LONGEST_SIDE = 1333  # Mask R-CNN sees no more, and every instance has a mask of the image's size


class Subject(NamedTuple):
    image: Image.Image
    category: Interaction | None = None  # that it should show
    boxes: Sequence[Box] = ()  # of its person and its object, if both were found


class Extractor:
    def __init__(self, files: Iterable[Path], device: torch.device, *key_parts: object) -> None:
        self.device = device
        code = [file_digest(Path(file)) for file in (__file__, geometry.__file__, reading.__file__)]
        code.append(source_digest([Path(perception.__file__).parent]))
        software = [*code, *map(version, LIBRARIES.split())]
        weights = [file_digest(file) for file in files]
        self.identity = digest_of([type(self).__name__, weights, software, device.type, key_parts])

    def __call__(self, subjects: Sequence[Subject]) -> Vectors:
        raise NotImplementedError


class Poses(Extractor):
    """People, joints and the object, as a `geometry.RECORD`."""

    def __init__(self, detector: Path, poses: Mapping[PartName, Path], device: torch.device) -> None:
        super().__init__([detector, *poses.values()], device, list(poses), Guidance().model_dump())
        self.parts = tuple(poses)
        self.perceiver = Perceiver(device, detector, poses["body"], poses.get("hands"), poses.get("animal"))

    def __call__(self, subjects: Sequence[Subject]) -> Vectors:
        alike: dict[tuple[int, int], dict[int, Image.Image]] = defaultdict(dict)
        for index, (image, *_) in enumerate(subjects):
            if max(image.size) > LONGEST_SIDE:
                image = image.copy()
                image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
            alike[image.size][index] = image
        records = {}
        for size, batch in alike.items():
            objects = [each.object if (each := subjects[index].category) else None for index in batch]
            prompts = list(map(geometry.detection_prompt, objects))
            guidances = list(map(self._guidance, objects))
            scenes = self.perceiver.detect_scenes(_pixels(batch.values(), self.device), prompts, guidances)
            for index, scene, object in zip(batch, scenes, objects, strict=True):
                records[index] = geometry.measure(scene, size, object).reshape(1).view(np.float32)
        return [records[index] for index in range(len(subjects))]

    def _guidance(self, object: str | None) -> Guidance:
        wanted = object is None or is_animal(object)
        return Guidance(parts=tuple(part for part in self.parts if part != "animal" or wanted))


class Inception(Extractor):
    """The 2048 pooled features of FID's Inception-v3, after clean-fid's antialiased bicubic resizing."""

    def __init__(self, weights: Path, device: torch.device) -> None:
        super().__init__([weights], device)
        self.weights = weights

    @cached_property
    def network(self) -> torch.nn.Module:
        from torch_fidelity import FeatureExtractorInceptionV3

        try:
            torch.load(self.weights, "meta", weights_only=True)  # the library would run a pickle's code
            network = FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], str(self.weights))
        except Exception as error:  # unpickling a foreign file can raise nearly anything
            cause = f"{self.weights} holds no weights of Inception-v3 ({type(error).__name__})"
            remedy = "give ", Option("inception"), " torch-fidelity's weights-inception-2015-12-05 file"
            raise InputError(f"{cause}: ", *remedy, field="inception") from error
        return network.to(self.device)

    @torch.inference_mode()
    def __call__(self, subjects: Sequence[Subject]) -> Vectors:
        resized = (each.image.resize((299, 299), Image.Resampling.BICUBIC) for each in subjects)
        (features,) = self.network(_pixels(resized, self.device))
        return features.numpy(force=True)


class Embeddings(Extractor):
    """CLIP's or DINOv2's, of the whole image."""

    def __init__(self, encoder: ClipEncoder | DinoEncoder) -> None:
        super().__init__(encoder.files, encoder.device)
        self.encoder = encoder

    def __call__(self, subjects: Sequence[Subject]) -> Vectors:
        return self.encoder.images(each.image for each in subjects).numpy(force=True)


class Verbs(Extractor):
    """The interaction scorer's score for the image's category: 0 with no pair, and NaN if it cannot judge."""

    def __init__(self, scorer: VerbScorer, device: torch.device) -> None:
        super().__init__(scorer.files, device)
        self.scorer = scorer

    def __call__(self, subjects: Sequence[Subject]) -> Vectors:
        queries = []
        for image, category, boxes in subjects:
            assert category
            person, thing = boxes or [(0, 0, *image.size)] * 2
            queries.append(Query(image, person, thing, category.object, [category.verb]))
        scores = [
            own.get(query.verbs[0], np.nan) for query, own in zip(queries, self.scorer(queries), strict=True)
        ]
        return (np.array(scores) * [bool(each.boxes) for each in subjects]).astype(np.float32)[:, None]


def _pixels(pictures: Iterable[Image.Image], device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.stack([np.asarray(each) for each in pictures])).to(device).permute(0, 3, 1, 2)
