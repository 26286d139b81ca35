"""Image and text encoders in transformers' layout, such as CLIP. Each loads when it is first used."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor

from hoifast.errors import HoifastError, InputError, Option
from hoifast.files import absolute, exists, load_json
from hoifast.loading.source import HUB_NAME
from hoifast.perception import DEFAULT_CLIP as DEFAULT_CLIP
from hoifast_engines.errors import one_line

_FILES = ["*.json", "*.txt", "model*.safetensors"]  # all that is read of a model


def is_hub_name(given: str | Path) -> bool:
    """Beside a folder named models, "models/clpi" is a typing error and not a name on the hub."""
    return bool(HUB_NAME.fullmatch(str(given))) and not exists(absolute(str(given).partition("/")[0]))


def fetch_encoder(given: str | Path, option: str) -> Path:
    """The folder that `given` names, downloaded if it is `OWNER/NAME[@REVISION]`. Errors blame `option`."""
    name, _, revision = str(given).partition("@")
    if not is_hub_name(name):
        return absolute(given)
    from huggingface_hub import snapshot_download

    remedy = ": give ", Option(option), " a local copy"
    try:
        folder = Path(snapshot_download(name, revision=revision or None, allow_patterns=_FILES))
    except Exception as error:  # the hub's HTTP client, its Xet client and the disk share no base class
        cause = type(error).__name__
        raise HoifastError(f"{given} cannot be downloaded ({cause})", *remedy, field=option) from error
    if not any(folder.glob("*.safetensors")):
        raise HoifastError(f"no weights in safetensors came with {given}", *remedy, field=option)
    return folder


class Encoder:
    MODEL_TYPES: ClassVar[tuple[str, ...]]

    def __init__(self, folder: Path, device: torch.device | str, option: str) -> None:
        self.folder, self.device, self.option = folder, torch.device(device), option
        self.files = sorted(file for pattern in _FILES for file in folder.glob(pattern))
        config = load_json(folder / "config.json")
        self.model_type = config.get("model_type") if isinstance(config, dict) else None
        if self.model_type not in self.MODEL_TYPES or not any(folder.glob("model*.safetensors")):
            raise self._refusal(f"holds no {self.MODEL_TYPES[0]} model in safetensors")

    @cached_property
    def loaded(self) -> tuple[Any, Any]:
        """The network and its image processor."""
        from transformers import AutoImageProcessor, AutoModel

        from hoifast.loading.pretrained import load_pretrained

        with self._loading():
            # The file's own choice of attention could name a kernel to download.
            network = load_pretrained(AutoModel, self.folder, attn_implementation="sdpa")
            processor = AutoImageProcessor.from_pretrained(self.folder)
        return network.to(self.device).eval(), processor

    @contextmanager
    def _loading(self) -> Iterator[None]:
        from hoifast.loading.pretrained import quietly

        try:
            with quietly():
                yield
        except Exception as error:  # whatever a damaged file makes its reader raise
            raise self._refusal(f"cannot be loaded ({one_line(error)})") from error

    def _pixels(self, images: Iterable[Image.Image], **options: bool) -> Tensor:
        return self.loaded[1](images=list(images), return_tensors="pt", **options).pixel_values.to(
            self.device
        )

    def _refusal(self, cause: str) -> InputError:
        return InputError(f"{self.folder} {cause}: correct ", Option(self.option), field=self.option)


class DinoEncoder(Encoder):
    MODEL_TYPES = "dinov2", "dinov2_with_registers"

    @torch.inference_mode()
    def images(self, images: Iterable[Image.Image]) -> Tensor:
        """[N, d]: the class token of each whole image. A centre crop would cut the person off a tall one."""
        network, processor = self.loaded
        size = processor.crop_size["width"], processor.crop_size["height"]
        whole = (image.resize(size, Image.Resampling.BICUBIC) for image in images)
        return network(self._pixels(whole, do_resize=False, do_center_crop=False)).pooler_output


class ClipEncoder(Encoder):
    """Its embeddings are unit vectors, [N, d]."""

    MODEL_TYPES: ClassVar[tuple[str, ...]] = ("clip",)

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        # SigLIP's own class needs the sentencepiece package, and its tokenizer.json does not.
        kind = PreTrainedTokenizerFast if self.model_type == "siglip" else AutoTokenizer
        with self._loading():
            return kind.from_pretrained(self.folder)

    @torch.inference_mode()
    def images(self, images: Iterable[Image.Image]) -> Tensor:
        features = self.loaded[0].get_image_features(self._pixels(images))
        return torch.nn.functional.normalize(features.pooler_output)

    @torch.inference_mode()
    def texts(self, texts: Sequence[str]) -> Tensor:
        network = self.loaded[0]
        limit = network.config.text_config.max_position_embeddings
        padding = "max_length" if self.model_type == "siglip" else "longest"  # SigLIP reads the last position
        tokens = self.tokenizer(
            list(texts), padding=padding, truncation=True, max_length=limit, return_tensors="pt"
        )
        features = network.get_text_features(**tokens.to(self.device))
        return torch.nn.functional.normalize(features.pooler_output)

    @property
    def logit_scale(self) -> float:
        return self.loaded[0].logit_scale.exp().item()


class ClipOrSiglipEncoder(ClipEncoder):
    """For the verb scorer. The benchmark's metrics are defined on CLIP alone."""

    MODEL_TYPES = "clip", "siglip"
