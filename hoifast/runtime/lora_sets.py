"""Named sets of LoRAs, which requests choose from. They share one checkpoint's networks and graphs."""

from __future__ import annotations

import copy
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from hoifast.errors import HoifastError, InputError, Option
from hoifast.loading.embeddings import add_embeddings
from hoifast.loading.lora import Change, read_changes
from hoifast.loading.source import Lora
from hoifast.loading.spec import ModelSpec
from hoifast.loading.text import TextEncoder
from hoifast.runtime.failures import explained_failures
from hoifast.runtime.models import LoadedModel, origin_fields
from hoifast.sampling.model import Model

if TYPE_CHECKING:
    from hoifast.loading.checkpoint import Checkpoint

log = logging.getLogger(__name__)

Changes = dict[nn.Module, dict[str, list[Change]]]  # by network, and by the name of a parameter


class LoraSets:
    """A set that cannot be loaded is logged, and fails only the requests that name it."""

    def __init__(self, spec: ModelSpec) -> None:
        self.loaded: dict[str, LoadedModel] = {}
        self._failures: dict[str, str] = {}
        self._specs: dict[str, ModelSpec] = {}  # of the model with a set merged into it
        self._read: dict[str, tuple[Checkpoint, Changes]] = {}
        for name, given in spec.lora_sets.items():
            with self._loading(name):
                self._specs[name] = replace(spec, loras=(*spec.loras, *map(Lora.parse, given)), lora_sets={})
        self._merged = len(spec.loras)

    def choose(self, name: str) -> LoadedModel:
        if name in self._failures:
            raise InputError(Option("lora_set", name), f" could not be loaded: {self._failures[name]}")
        if name not in self.loaded:
            known = f"use one of {', '.join(self.loaded)}" if self.loaded else "none was loaded"
            raise InputError(f"there is no LoRA set {name!r}: {known}", field="lora_set")
        return self.loaded[name]

    def read(self, checkpoint: Checkpoint) -> set[str]:
        """Before the U-Net is lowered. Returns the names of its weights that any set changes."""
        encoders = [encoder for _, encoder in checkpoint.clips]
        for name, spec in self._specs.items():
            changes: Changes = defaultdict(lambda: defaultdict(list))
            with self._loading(name):
                for lora in spec.loras[self._merged :]:
                    for network, weight, change in read_changes(lora, checkpoint.unet, *encoders):
                        change.to("meta").checked(network.get_parameter(weight).to("meta", torch.float32))
                        changes[network][weight].append(change)
                triggers = add_embeddings(encoders, spec.embeddings, spec.loras)
                scales = {lora.name: lora.scale for lora in spec.loras}
                self._read[name] = replace(checkpoint, triggers=triggers, lora_scales=scales), changes
        return {weight for _, changes in self._read.values() for weight in changes[checkpoint.unet]}

    def share(self, plain: LoadedModel) -> None:
        """Makes the sets that were `read` of the networks of `plain`."""
        for name in list(self._read):
            assert isinstance(plain.model, Model)
            (checkpoint, changes), spec, engine = self._read.pop(name), self._specs[name], plain.model.engine
            with self._loading(name), engine.exclusive():
                if unet := _merges(changes[checkpoint.unet], engine.device):
                    engine = engine.with_changes(unet)
                checkpoint = replace(
                    checkpoint,
                    text_encoder=_merging(checkpoint.text_encoder, changes),
                    text_encoder_2=_merging(checkpoint.text_encoder_2, changes),
                )
                model = plain.model.with_lora_set(engine, TextEncoder(checkpoint, spec.clip_skip))
                self.loaded[name] = plain.variant(model, **origin_fields(spec))

    def load_apart(self, plain: LoadedModel, load: Callable[[ModelSpec], LoadedModel]) -> None:
        """For an engine whose graphs hold the weights: each set is a model of its own."""
        for name, spec in self._specs.items():
            with self._loading(name):
                model = load(replace(spec, safety_checker=False)).model
                assert isinstance(model, Model)
                self.loaded[name] = plain.variant(model, **origin_fields(spec))

    @contextmanager
    def _loading(self, name: str) -> Iterator[None]:
        try:
            with explained_failures():
                yield
        except Exception as error:  # a file from anywhere may break the reader in any way
            self._failures[name] = error.message if isinstance(error, HoifastError) else repr(error)
            log.warning("The LoRA set %s is left out: %s", name, self._failures[name])


class _Merged(nn.Module):
    """Gives a weight with `changes` made to it."""

    def __init__(self, changes: Sequence[Change], device: torch.device) -> None:
        super().__init__()
        self.changes = [change.to(device) for change in changes]

    def forward(self, weight: Tensor) -> Tensor:
        merged = weight.float()
        for change in self.changes:
            merged = change(merged)
        return merged.to(weight.dtype)


def _merges(changes: dict[str, list[Change]], device: torch.device) -> dict[str, _Merged]:
    return {name: _Merged(each, device) for name, each in changes.items()}


def _merging(encoder: Any, changes: Changes) -> Any:
    """A view that shares the weights, and merges each as it is read: once a prompt, which costs little."""
    if not changes[encoder]:
        return encoder
    view = copy.deepcopy(encoder, {id(each): each for each in (*encoder.parameters(), *encoder.buffers())})
    for name, merge in _merges(changes[encoder], encoder.device).items():
        layer, _, kind = name.rpartition(".")
        parametrize.register_parametrization(view.get_submodule(layer), kind, merge, unsafe=True)
    return view
