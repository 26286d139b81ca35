"""The networks that turn an image into a vector. Each loads when it is first given one."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from hoifast import perception
from hoifast.errors import InputError
from hoifast.evaluation import geometry
from hoifast.imaging import reading
from hoifast.loading.files import read_json
from hoifast.perception.parts import is_animal
from hoifast.perception.perceiver import Perceiver
from hoifast.presets import Guidance, PartName
from hoifast_engines.digests import digest_of, file_digest, source_digest, version
from hoifast_engines.errors import one_line

Vectors = Sequence[NDArray[np.float32]] | NDArray[np.float32]
LIBRARIES = (
    "onnxruntime",
    "opencv-python-headless",
    "pillow",
    "torch",
    "torch-fidelity",
    "torchvision",
    "transformers",
)
LONGEST_SIDE = 1333  # Mask R-CNN sees no more, and every instance has a mask of the image's size
FILES = ["*.json", "*.txt", "model*.safetensors"]  # what is read of a model in transformers' layout


class Subject(NamedTuple):
    image: Image.Image
    object: str | None = None  # that it should show


class Extractor:
    def __init__(self, files: Iterable[Path], device: torch.device, *facts: object) -> None:
        self.device = device
        code = [file_digest(Path(file)) for file in (__file__, geometry.__file__, reading.__file__)]
        software = [*code, source_digest([Path(perception.__file__).parent]), *map(version, LIBRARIES)]
        weights = [file_digest(file) for file in files]
        self.identity = digest_of([type(self).__name__, weights, software, device.type, facts])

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
        for index, (image, _) in enumerate(subjects):
            if max(image.size) > LONGEST_SIDE:
                image = image.copy()
                image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
            alike[image.size][index] = image
        records = {}
        for size, batch in alike.items():
            objects = [subjects[index].object for index in batch]
            prompts, guidances = list(map(geometry.look_prompt, objects)), list(map(self._guidance, objects))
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
            raise InputError(
                f"{self.weights} holds no weights of torch-fidelity's Inception-v3 ({type(error).__name__}): "
                "give --inception its weights-inception-2015-12-05 file"
            ) from error
        return network.to(self.device)

    @torch.inference_mode()
    def __call__(self, subjects: Sequence[Subject]) -> Vectors:
        resized = (image.resize((299, 299), Image.Resampling.BICUBIC) for image, _ in subjects)
        (features,) = self.network(_pixels(resized, self.device))
        return features.numpy(force=True)


class _Transformer(Extractor):
    """A folder in transformers' layout."""

    option: str
    kinds: tuple[str, ...]

    def __init__(self, folder: Path, device: torch.device) -> None:
        files = sorted(file for pattern in FILES for file in folder.glob(pattern))
        kind = read_json(folder / "config.json").get("model_type")
        if kind not in self.kinds or not any(file.suffix == ".safetensors" for file in files):
            raise InputError(f"{folder} holds no {self.kinds[0]} model in safetensors: correct {self.option}")
        super().__init__(files, device)
        self.folder = folder

    @cached_property
    def loaded(self) -> tuple[Any, Any]:
        from transformers import AutoModel, AutoProcessor

        from hoifast.loading.pretrained import load_pretrained

        try:
            # The file's own choice of attention could name a kernel to download.
            network = load_pretrained(AutoModel, self.folder, attn_implementation="sdpa")
            return network.to(self.device).eval(), AutoProcessor.from_pretrained(self.folder)
        except Exception as error:  # whatever a damaged file makes its reader raise
            cause = one_line(error)
            raise InputError(f"{self.folder} cannot be loaded ({cause}): correct {self.option}") from error

    def _inputs(self, pictures: Iterable[Image.Image], **options: bool) -> torch.Tensor:
        return self.loaded[1](images=list(pictures), return_tensors="pt", **options).pixel_values.to(
            self.device
        )


class Dino(_Transformer):
    """DINOv2's class token, of the whole image: a centre crop would cut the person off a tall reference."""

    option, kinds = "--dino", ("dinov2", "dinov2_with_registers")

    @torch.inference_mode()
    def __call__(self, subjects: Sequence[Subject]) -> Vectors:
        network, processor = self.loaded
        size = processor.crop_size["width"], processor.crop_size["height"]
        whole = (image.resize(size, Image.Resampling.BICUBIC) for image, _ in subjects)
        return network(self._inputs(whole, do_resize=False, do_center_crop=False)).pooler_output.numpy(
            force=True
        )


class Clip(_Transformer):
    """Unit vectors, of images and of texts."""

    option, kinds = "--clip", ("clip",)

    @torch.inference_mode()
    def __call__(self, subjects: Sequence[Subject]) -> Vectors:
        pixels = self._inputs(image for image, _ in subjects)
        return _unit(self.loaded[0].get_image_features(pixels).pooler_output)

    @torch.inference_mode()
    def texts(self, texts: Sequence[str]) -> Vectors:
        network, processor = self.loaded
        limit = network.config.text_config.max_position_embeddings
        tokens = processor.tokenizer(
            list(texts), padding=True, truncation=True, max_length=limit, return_tensors="pt"
        )
        return _unit(network.get_text_features(**tokens.to(self.device)).pooler_output)


def _unit(vectors: torch.Tensor) -> NDArray[np.float32]:
    return torch.nn.functional.normalize(vectors).numpy(force=True)


def _pixels(pictures: Iterable[Image.Image], device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.stack([np.asarray(each) for each in pictures])).to(device).permute(0, 3, 1, 2)
