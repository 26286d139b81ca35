"""Textual inversions: learned vectors that a word of the prompt stands for."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from hoifast.errors import InputError
from hoifast.loading.source import Lora

Triggers = Mapping[str, Sequence[int]]  # a word in lower case: the ids of its vectors, in every text encoder

BUNDLED = "bundle_emb."  # then WORD.KEY, in a LoRA that brings its own
_A1111_KEYS = {"emb_params", "string_to_param.*", "clip_l", "clip_g"}


def add_embeddings(encoders: Sequence[Any], files: Sequence[Path], loras: Sequence[Lora]) -> Triggers:
    """Appends the vectors to each encoder's table of tokens. A file's word overrides a LoRA's."""
    found = [(lora.path, *each) for lora in loras for each in _bundled(lora.path).items()]
    found += [(file, *each) for file in files for each in _read(file).items()]
    tables = [encoder.get_input_embeddings().weight for encoder in encoders]
    first = end = max(map(len, tables))
    triggers, added = {}, []
    for file, word, tensors in found:
        vectors = [torch.atleast_2d(tensors[key]) for key in sorted(tensors, reverse=True)]  # clip_l first
        widths, wanted = ([each.shape[-1] for each in some] for some in (vectors, tables))
        if widths != wanted:
            raise InputError(
                f"the embedding {word} in {file} has the width {widths}, and the model reads {wanted}; "
                "use one that was made for this model's family"
            )
        length = len(vectors[0])
        if any(each.shape[:-1] != (length,) or not each.float().isfinite().all() for each in vectors):
            raise InputError(f"the embedding {word} in {file} has invalid values; use an undamaged file")
        triggers[word.lower()], end = range(end, end + length), end + length
        added.append(vectors)
    for encoder, table, *vectors in zip(encoders, tables, *added, strict=True) if added else ():
        rows = [
            nn.functional.pad(table, (0, 0, 0, first - len(table))),
            *(each.to(table) for each in vectors),
        ]
        encoder.set_input_embeddings(nn.Embedding.from_pretrained(torch.cat(rows)))
    return triggers


def triggers_of(tokenizer: Any) -> Triggers:
    """Of the embeddings that diffusers has loaded. It names a word's further vectors WORD_1, WORD_2, …"""
    added = {
        word: index
        for word, index in tokenizer.get_added_vocab().items()
        if word not in tokenizer.all_special_tokens
    }
    return {
        word.lower(): [
            index,
            *map(added.__getitem__, takewhile(added.__contains__, (f"{word}_{i}" for i in count(1)))),
        ]
        for word, index in added.items()
    }


def _read(file: Path) -> dict[str, dict[str, Tensor]]:
    """A1111's files are called by their name, and diffusers' by their keys."""
    tensors = load_file(file)
    if tensors.keys() <= _A1111_KEYS:
        return {file.stem: tensors}
    return {word: {"": tensor} for word, tensor in tensors.items()}


def _bundled(file: Path) -> dict[str, dict[str, Tensor]]:
    words: dict[str, dict[str, Tensor]] = defaultdict(dict)
    with safe_open(file, "pt") as opened:
        for key in (key for key in opened.keys() if key.startswith(BUNDLED)):  # noqa: SIM118
            word, _, name = key.removeprefix(BUNDLED).partition(".")
            words[word][name] = opened.get_tensor(key)
    return words
