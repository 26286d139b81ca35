"""Image and text encoders in transformers' layout, such as CLIP. Each loads when it is first used."""

from collections.abc import Iterable, Sequence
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
        kind = config.get("model_type") if isinstance(config, dict) else None
        if kind not in self.MODEL_TYPES or not any(file.suffix == ".safetensors" for file in self.files):
            raise self._refusal(f"holds no {self.MODEL_TYPES[0]} model in safetensors")

    @cached_property
    def loaded(self) -> tuple[Any, Any]:
        """The network and its processor."""
        from transformers import AutoModel, AutoProcessor

        from hoifast.loading.pretrained import load_pretrained

        try:
            # The file's own choice of attention could name a kernel to download.
            network = load_pretrained(AutoModel, self.folder, attn_implementation="sdpa")
            processor = AutoProcessor.from_pretrained(self.folder)
        except Exception as error:  # whatever a damaged file makes its reader raise
            raise self._refusal(f"cannot be loaded ({one_line(error)})") from error
        return network.to(self.device).eval(), processor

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

    MODEL_TYPES = ("clip",)

    @torch.inference_mode()
    def images(self, images: Iterable[Image.Image]) -> Tensor:
        features = self.loaded[0].get_image_features(self._pixels(images))
        return torch.nn.functional.normalize(features.pooler_output)

    @torch.inference_mode()
    def texts(self, texts: Sequence[str]) -> Tensor:
        network, processor = self.loaded
        limit = network.config.text_config.max_position_embeddings
        tokens = processor.tokenizer(
            list(texts), padding=True, truncation=True, max_length=limit, return_tensors="pt"
        )
        features = network.get_text_features(**tokens.to(self.device))
        return torch.nn.functional.normalize(features.pooler_output)

    @property
    def logit_scale(self) -> float:
        return self.loaded[0].logit_scale.exp().item()
