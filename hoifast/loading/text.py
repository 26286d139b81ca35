"""Turns prompts into the U-Net's conditioning."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import BatchEncoding, CLIPTextModel, CLIPTokenizer


class TextEncoder:
    """Takes over `model`, which is moved to `device` and `dtype`. Threads can share an instance."""

    def __init__(
        self, tokenizer: CLIPTokenizer, model: CLIPTextModel, device: torch.device | str, dtype: torch.dtype
    ) -> None:
        self.tokenizer = tokenizer
        self.model = model.to(device, dtype)
        self._room = tokenizer.model_max_length - 2  # between the start and end tokens

    @torch.no_grad()
    def encode(self, prompts: Sequence[str]) -> Tensor:
        """[N, L, D], with L the tokenizer's `model_max_length`."""
        tokenizer, device = self.tokenizer, self.model.device
        ids = torch.full((len(prompts), tokenizer.model_max_length), tokenizer.pad_token_id)
        mask = torch.zeros_like(ids)
        for row, prompt in enumerate(prompts):
            words = self._tokenize(prompt).input_ids[: self._room]
            tokens = torch.tensor([tokenizer.bos_token_id, *words, tokenizer.eos_token_id])
            ids[row, : len(tokens)] = tokens
            mask[row, : len(tokens)] = 1
        masked = getattr(self.model.config, "use_attention_mask", False)  # most models attend to the padding
        return self.model(
            ids.to(device), attention_mask=mask.to(device) if masked else None
        ).last_hidden_state

    def cut(self, prompt: str) -> str:
        """The end of `prompt` that the model does not see, as it was written, or "" if all of it fits."""
        spans = self._tokenize(prompt).offset_mapping
        return prompt[spans[self._room][0] :].strip() if len(spans) > self._room else ""

    def tokens_within(self, prompt: str, start: int, end: int) -> Tensor:
        """fp32 [L]: 1 at the tokens that the model sees of those characters."""
        chosen = torch.zeros(self.tokenizer.model_max_length, dtype=torch.float32, device="cpu")
        for index, (first, last) in enumerate(self._tokenize(prompt).offset_mapping[: self._room], start=1):
            chosen[index] = first < end and last > start
        return chosen

    def _tokenize(self, prompt: str) -> BatchEncoding:
        # Padding and truncation are state of the tokenizer, which threads would race to set.
        # Lone surrogates, which stand for undecodable bytes on a command line, become one "?" each.
        text = prompt.encode(errors="replace").decode()
        return self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
