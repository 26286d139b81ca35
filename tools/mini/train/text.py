"""The tokenizer, the text encoder, and the captions that they are trained on."""

import string
from collections import Counter
from itertools import pairwise

import numpy as np
import torch
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from tools.mini.render.interactions import INTERACTIONS, Interaction

TOKENS, WIDTH = 24, 48
_SUBJECTS = ("man", "woman", "child")
_SYNONYMS = {"bicycle": "bike", "sports ball": "ball"}


def _learn_merges(words: set[str]) -> list[tuple[str, str]]:
    """Byte-pair encoding, continued until each of `words` is one token."""
    spellings = [f" {' '.join(word)}</w> " for word in sorted(words)]
    merges = []
    while pairs := Counter(pair for spelling in spellings for pair in pairwise(spelling.split())):
        left, right = pairs.most_common(1)[0][0]
        merges.append((left, right))
        spellings = [spelling.replace(f" {left} {right} ", f" {left}{right} ") for spelling in spellings]
    return merges


def build_tokenizer() -> CLIPTokenizer:
    """CLIP's scheme with a small vocabulary: other words are spelt out in bytes."""
    captions = [caption for interaction in INTERACTIONS for caption in interaction.captions]
    merges = _learn_merges({*" ".join(captions).split(), *_SUBJECTS, *_SYNONYMS.values()})
    alphabet = sorted(ByteLevel.alphabet())
    tokens = [*alphabet, *(f"{byte}</w>" for byte in alphabet), *dict.fromkeys(map("".join, merges))]
    vocabulary = {token: k for k, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    return CLIPTokenizer(vocab=vocabulary, merges=merges, model_max_length=TOKENS)


def build_text_encoder() -> CLIPTextModel:
    tokenizer = build_tokenizer()
    config = CLIPTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        projection_dim=WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=TOKENS,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    return CLIPTextModel(config)


def _caption(interaction: Interaction, rng: np.random.Generator) -> str:
    name, kind = interaction.object.name, rng.random()
    if kind < 0.1:
        return ""
    if kind < 0.15:
        return name  # what GeCHO's ControlNet and Prompt-Attention are given
    caption = interaction.captions[rng.integers(2)]
    if kind < 0.8:
        return caption
    # Other wordings, and made-up words, so that a prompt off the template still gives its object.
    if rng.random() < 0.4:
        caption = caption.replace("person", rng.choice(_SUBJECTS))
    if rng.random() < 0.4:
        caption = caption.replace(name, _SYNONYMS.get(name, name))
    words = caption.split()
    for _ in range(rng.integers(4)):
        word = "".join(rng.choice(list(string.ascii_lowercase), rng.integers(1, 6)))
        words.insert(min(len(words), rng.integers(len(words) + 3)), word)
    return " ".join(words)


def caption_table(variants: int = 2000) -> tuple[Tensor, Tensor]:
    """Token ids [interactions, variants, TOKENS], and which of those tokens name the object."""
    tokenizer, rng = build_tokenizer(), np.random.default_rng(0)
    ids, names_object = [], []
    for interaction in INTERACTIONS:
        captions = [_caption(interaction, rng) for _ in range(variants)]
        ids.append(tokenizer(captions, padding="max_length", truncation=True, return_tensors="pt").input_ids)
        name = interaction.object.name
        own = tokenizer(f"{name} {_SYNONYMS.get(name, name)}", add_special_tokens=False).input_ids
        names_object.append(torch.isin(ids[-1], torch.tensor(own)))
    return torch.stack(ids), torch.stack(names_object)
