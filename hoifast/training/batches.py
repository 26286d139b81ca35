"""The frozen encoders' side of training: batches of latents, and prompts that are encoded once."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from diffusers import AutoencoderKL
from torch import Tensor
from torch.utils.data import DataLoader

from hoifast.errors import InputError, Option
from hoifast.loading.text import TextEncoder
from hoifast.training.draws import Key, Viewer, Views, filled, keys_at
from hoifast.training.examples import Example

log = logging.getLogger(__name__)

MAX_PROMPTS = 2048  # 0.3 GB for SD 2; HICO-DET's templates and names are 680
CHUNK = 8


class Batch(NamedTuple):
    latents: Tensor  # [N, 4, h, w]
    context: Tensor  # [N, 5, h, w]: the mask and the masked image's latent
    condition: Tensor  # [N, 1, 4]: a box
    captions: Sequence[str]
    objects: Sequence[str]


class Prompts:
    """Keeps every object's name encoded, and the captions too unless there are very many."""

    def __init__(self, encoder: TextEncoder, examples: list[Example]) -> None:
        names = {"", *(each.object for each in examples)}
        everything = names.union(*(each.captions for each in examples))
        texts = sorted(everything if len(everything) <= MAX_PROMPTS else names)
        chunks = (encoder.encode(texts[k : k + CHUNK]) for k in range(0, len(texts), CHUNK))
        self.table = dict(zip(texts, (row for chunk in chunks for row in chunk), strict=True))
        self.encoder = encoder
        if len(texts) == len(everything):
            encoder.to("cpu", self.table[""].dtype)  # it is not needed again

    def __call__(self, texts: Sequence[str]) -> Tensor:
        if all(text in self.table for text in texts):
            return torch.stack([self.table[text] for text in texts])
        return self.encoder.encode(texts)


def normal(shape: Sequence[int], seeds: Iterable[int], device: torch.device) -> Tensor:
    """[N, *shape], each row from its own seed."""
    generator = torch.Generator(device)
    return torch.stack([torch.randn(shape, generator=generator.manual_seed(s), device=device) for s in seeds])


class Batches:
    def __init__(
        self, viewer: Viewer, vae: AutoencoderKL, accelerator: Accelerator, workers: int | None
    ) -> None:
        self.viewer, self.vae, self.accelerator = viewer, vae, accelerator
        self.device = accelerator.device
        if workers is None:  # on a CPU, every core is already training
            cores = (os.cpu_count() or 1) // accelerator.num_processes
            workers = 0 if self.device.type == "cpu" else min(8, cores)
        self.workers = workers
        self.unusable: set[str] = set()
        self._cache: list[tuple[Any, ...]] = []  # a row of a Batch for each example

    def at(self, shares: Iterable[range]) -> Iterator[Batch]:
        """A batch for each range of positions."""
        count = len(self.viewer.examples.items)
        keys = (keys_at(positions, self.viewer.seed, count) for positions in shares)
        return map(self._from_cache, keys) if self._cache else map(self._encode, self._load(keys))

    def cache(self, report: Callable[[int, int], None]) -> None:
        """Encodes each example as the first pass sees it, for all passes. The processes share the work."""
        count, processes = len(self.viewer.examples.items), self.accelerator.num_processes
        keys = [(index, 0) for index in range(count)]
        chunks = [keys[start : start + CHUNK] for start in range(0, count, CHUNK)]
        mine = map(self._encode, self._load(chunks[self.accelerator.process_index :: processes]))
        for _ in chunks[::processes]:  # a chunk from each process, for as long as it has any
            parts = [part.cpu() if isinstance(part, Tensor) else part for part in next(mine, ())]
            for batch in gather_object([parts]):
                self._cache += zip(*batch, strict=True)
            report(len(self._cache), count)

    def _from_cache(self, keys: list[Key]) -> Batch:
        *tensors, captions, objects = zip(*(self._cache[index] for index, _ in keys), strict=True)
        latents, context, condition = (torch.stack(t).to(self.device, non_blocking=True) for t in tensors)
        return Batch(latents, context, condition, captions, objects)

    def _load(self, keys: Iterable[list[Key]]) -> Iterator[Views]:
        loader = DataLoader(
            self.viewer,
            batch_size=None,
            sampler=keys,
            num_workers=self.workers,
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),  # or it would draw from the global one
        )
        for views in loader:
            if isinstance(views, InputError):
                raise views
            for name in views.faults.keys() - self.unusable:
                self.unusable.add(name)
                log.warning("Another example is used instead, because %s", views.faults[name])
            if (count := len(self.unusable)) > self.viewer.examples.max_unusable:
                remedy = "raise ", Option("max_bad"), " to go on, or replace them and start a new run"
                raise InputError(f"too many images are unusable ({count} so far): ", *remedy, field="images")
            yield views

    @torch.no_grad()
    def _encode(self, views: Views) -> Batch:
        pixels, boxes = (each.to(self.device, non_blocking=True) for each in (views.pixels, views.boxes))
        image = (pixels.permute(0, 3, 1, 2) / 127.5 - 1).to(self.vae.dtype)
        mask = filled(boxes[:, 1:], image.shape[-1])
        whole, masked = (self.vae.encode(each).latent_dist for each in (image, image * ~mask))
        mean, deviation = torch.cat([whole.mean, masked.mean], 1), torch.cat([whole.std, masked.std], 1)
        sample = mean + deviation * normal(mean.shape[1:], views.seeds, self.device)
        latents, known = (sample * self.vae.config.scaling_factor).to(mean.dtype).chunk(2, dim=1)
        factor = image.shape[-1] // latents.shape[-1]
        context = torch.cat([mask[..., ::factor, ::factor].to(known), known], dim=1)  # nearest, as diffusers'
        return Batch(latents, context, boxes[:, :1], views.captions, views.objects)
