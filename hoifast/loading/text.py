"""Turns prompts into the U-Net's conditioning, as diffusers does and, for its syntax, as A1111 does."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from hoifast import prompts
from hoifast.errors import InputError, Option
from hoifast.loading.chunks import Chunker, Token
from hoifast.loading.embeddings import Triggers
from hoifast.request import InpaintRequest, PromptSyntax, Sampling

if TYPE_CHECKING:
    from hoifast.loading.checkpoint import Checkpoint

MAX_CHUNKS = 3  # each length is another graph or engine
_SD2_LAYERS = 23  # its text encoder is published without its last layer


@dataclass(frozen=True, eq=False)
class Embedding:
    hidden: Tensor  # [L · chunks, D], where a chunk has L tokens: 77 in Stable Diffusion
    pooled: Tensor | None = None  # SDXL's [P]


class TextEncoder:
    """Threads can share an instance. `clip_skip` counts as in A1111: 2 is the last layer but one."""

    def __init__(self, checkpoint: Checkpoint, clip_skip: int | None = None) -> None:
        is_xl, self._lora_scales = checkpoint.text_encoder_2 is not None, checkpoint.lora_scales
        self._clips = [_Clip(*pair, checkpoint.triggers, clip_skip or 1, is_xl) for pair in checkpoint.clips]
        self.tokenizer, self._zero_empty = checkpoint.tokenizer, checkpoint.zero_empty_negative
        # The caches do not refer back to this object, so dropping it frees the networks at once.
        self._embed = lru_cache(16)(partial(_embed, self._clips, self._zero_empty))

    def with_clip_skip(self, clip_skip: int) -> Self:
        """It shares the networks."""
        view = copy.copy(self)
        view._clips = [copy.copy(clip).reading(clip_skip) for clip in self._clips]
        view._embed = lru_cache(16)(partial(_embed, view._clips, self._zero_empty))
        return view

    def to(self, device: torch.device | str, dtype: torch.dtype) -> Self:
        for clip in self._clips:
            clip.model.to(device, dtype)
        return self

    def embed(self, prompt: str, syntax: PromptSyntax = "a1111") -> Embedding:
        """In as few chunks as hold the prompt."""
        return self._embed(prompt, syntax, False, self._count(prompt, syntax))

    def pair(self, request: Sampling) -> tuple[Embedding, Embedding]:
        """The negative prompt and the prompt, at one length."""
        negative, syntax, count = request.negative_prompt, request.prompt_syntax, self._pair_count(request)
        unwanted = self._embed(negative, syntax, not negative, count)
        return unwanted, self._embed(request.prompt, syntax, False, count)

    def encode(self, texts: Sequence[str]) -> Tensor:
        """[N, L, D], of texts that are read without syntax, as captions are in training."""
        return torch.cat(
            [clip.encode([clip.chunks(text, "plain")[0] for text in texts])[0] for clip in self._clips], -1
        )

    def tokens_within(
        self, prompt: str, start: int, end: int, syntax: PromptSyntax = "plain", count: int = 1
    ) -> Tensor:
        """fp32 [L · count]: 1 at the tokens that the model sees of those characters."""
        chosen = torch.zeros(count, self.tokenizer.model_max_length, dtype=torch.float32, device="cpu")
        for row, chunk in enumerate(_filled(self._clips[0].chunks(prompt, syntax), count)):
            for index, token in enumerate(chunk, start=1):
                chosen[row, index] = token.start < end and token.end > start
        return chosen.flatten()

    def object_tokens(self, request: InpaintRequest) -> Tensor:
        """Where the prompt names the object, among the tokens of `pair`."""
        words = request.prompt if request.prompt_syntax == "plain" else prompts.without_tags(request.prompt)
        start, end = request.replace(prompt=words).object_span()
        return self.tokens_within(
            request.prompt, start, end, request.prompt_syntax, self._pair_count(request)
        )

    def cut(self, prompt: str, syntax: PromptSyntax = "plain") -> str:
        """The end of `prompt` that the model does not see, as it was written, or "" if all of it fits."""
        unseen = self._clips[0].chunks(prompt, syntax)[self._count(prompt, syntax) :]
        return next((prompt[token.start :].strip() for chunk in unseen for token in chunk), "")

    def notes(self, request: Sampling) -> Iterator[str]:
        """What the request's prompts say and the picture will not follow."""
        for name, text in ("prompt", request.prompt), ("negative prompt", request.negative_prompt):
            if cut := self.cut(text, request.prompt_syntax):
                yield f"The {name} is too long for the text encoder. This was cut: {cut}"
            if request.prompt_syntax == "plain":
                continue
            for feature, place in prompts.unsupported(text):
                yield f"{feature} is not supported, so {place} in the {name} was read as words."
            yield from prompts.unmet_tags(text, name, self._lora_scales)

    def _count(self, prompt: str, syntax: PromptSyntax) -> int:
        needed = max(len(clip.chunks(prompt, syntax)) for clip in self._clips)
        return min(needed, 1 if syntax == "plain" else MAX_CHUNKS)

    def _pair_count(self, request: Sampling) -> int:
        return max(
            self._count(text, request.prompt_syntax) for text in (request.prompt, request.negative_prompt)
        )


def _embed(
    clips: Sequence[_Clip],
    zero_empty: bool,
    prompt: str,
    syntax: PromptSyntax,
    empty_negative: bool,
    count: int,
) -> Embedding:
    parts = [clip.encode(_filled(clip.chunks(prompt, syntax), count)) for clip in clips]
    hidden, pooled = torch.cat([hidden for hidden, _ in parts], -1).flatten(0, 1), parts[-1][1]
    if zero_empty and empty_negative:
        return Embedding(torch.zeros_like(hidden), None if pooled is None else torch.zeros_like(pooled))
    return Embedding(hidden, pooled)


def _filled(chunks: list[list[Token]], count: int) -> list[list[Token]]:
    """`count` chunks. One is repeated, which attention cannot tell from the one; two get an empty third."""
    return chunks * count if len(chunks) == 1 else [*chunks, []][:count]


class _Clip:
    """One text encoder with its tokenizer."""

    def __init__(self, tokenizer: Any, model: Any, triggers: Triggers, clip_skip: int, is_xl: bool) -> None:
        self.tokenizer, self.model, self._is_xl = tokenizer, model, is_xl
        self.chunks = lru_cache(16)(Chunker(tokenizer, triggers).chunks)
        self.reading(clip_skip)

    def reading(self, clip_skip: int) -> Self:
        layers, is_xl = self.model.config.num_hidden_layers, self._is_xl
        if clip_skip > layers:
            raise InputError(
                Option("clip_skip"), f" is {clip_skip}, but the text encoder has {layers} layers"
            )
        # SDXL and SD 2 read the last layer but one unless they are told to go further back.
        self._layer = -(
            max(clip_skip, 2) if is_xl else max(clip_skip - 1, 1) if layers == _SD2_LAYERS else clip_skip
        )
        return self

    @torch.no_grad()
    def encode(self, chunks: Sequence[list[Token]]) -> tuple[Tensor, Tensor | None]:
        """[N, L, D], and the first chunk's pooled vector if the encoder has a head for one."""
        tokenizer, model = self.tokenizer, self.model
        ids = torch.full((len(chunks), tokenizer.model_max_length), tokenizer.pad_token_id)
        mask, weights = torch.zeros_like(ids), torch.ones(ids.shape, dtype=torch.float32)
        for row, chunk in enumerate(chunks):
            end = len(chunk) + 2
            ids[row, :end] = torch.tensor(
                [tokenizer.bos_token_id, *(t.id for t in chunk), tokenizer.eos_token_id]
            )
            weights[row, 1 : end - 1] = torch.tensor([token.weight for token in chunk])
            mask[row, :end] = 1
        masked = getattr(model.config, "use_attention_mask", False)  # most models attend to the padding
        output = model(
            ids.to(model.device),
            attention_mask=mask.to(model.device) if masked else None,
            output_hidden_states=True,
        )
        hidden = output.hidden_states[self._layer]
        hidden = hidden if self._is_xl else getattr(model, "text_model", model).final_layer_norm(hidden)
        if (weights != 1).any():
            hidden = _emphasised(hidden, weights.to(hidden.device))
        if not hasattr(model, "text_projection"):
            return hidden, None
        # transformers pools at the highest id, which an embedding's token would take from the end token.
        end = ids[0].tolist().index(tokenizer.eos_token_id)
        return hidden, model.text_projection(output.last_hidden_state[0, end])


def _emphasised(hidden: Tensor, weights: Tensor) -> Tensor:
    """Scales each token by its weight, and gives each chunk its mean back, as A1111 does."""
    scaled = hidden.float() * weights[..., None]
    ratio = hidden.float().mean((1, 2), keepdim=True) / scaled.mean((1, 2), keepdim=True)
    # A mean near zero makes the ratio arbitrary, or negative, and restoring it would ruin the prompt.
    return (scaled * torch.where((ratio > 0.5) & (ratio < 2), ratio, 1)).to(hidden.dtype)
