"""Splits a prompt into the chunks of weighted tokens that CLIP reads one at a time, where A1111 would."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from hoifast import prompts
from hoifast.loading.embeddings import Triggers
from hoifast.request import PromptSyntax

BACKTRACK = 20  # a full chunk ends at its last comma, if that is within so many tokens


class Token(NamedTuple):
    id: int
    weight: float
    start: int  # the characters of the prompt that it stands for
    end: int


class Chunker:
    def __init__(self, tokenizer: Any, triggers: Triggers) -> None:
        self.tokenizer, self._triggers = tokenizer, triggers
        self._room = tokenizer.model_max_length - 2  # between the start and end tokens
        self._comma = tokenizer.convert_tokens_to_ids(",</w>")
        words = "|".join(map(re.escape, sorted(triggers, key=len, reverse=True))) or "(?!)"
        self._trigger = re.compile(rf"(?<!\w)({words})(?!\w)", re.IGNORECASE | re.ASCII)

    def chunks(self, prompt: str, syntax: PromptSyntax) -> list[list[Token]]:
        plain = syntax == "plain"
        sections = (
            [[prompts.Phrase(prompt, 1.0, tuple(range(len(prompt))))]] if plain else prompts.parse(prompt)
        )
        chunks: list[list[Token]] = []
        for section in sections:
            chunk: list[Token] = []
            for group in (group for phrase in section for group in self._tokenize(phrase)):
                if chunk and len(chunk) + len(group) > self._room:
                    commas = [i + 1 for i, token in enumerate(chunk) if token.id == self._comma and not plain]
                    back = commas and self._room - commas[-1] < BACKTRACK and group[0].id != self._comma
                    end = commas[-1] if back else len(chunk)
                    chunks.append(chunk[:end])
                    chunk = chunk[end:]
                chunk += group
                while len(chunk) > self._room:  # an embedding of very many vectors
                    chunks.append(chunk[: self._room])
                    chunk = chunk[self._room :]
            if chunk or section is not sections[-1] or not chunks:
                chunks.append(chunk)
        return chunks

    def _tokenize(self, phrase: prompts.Phrase) -> Iterator[list[Token]]:
        """Each token alone, and an embedding's tokens together."""
        offset, at = 0, phrase.positions
        # Lone surrogates, which stand for undecodable bytes on a command line, become one "?" each.
        for index, text in enumerate(self._trigger.split(phrase.text.encode(errors="replace").decode())):
            if index % 2 and text.lower() in self._triggers:
                span = at[offset], at[offset + len(text) - 1] + 1
                yield [Token(each, phrase.weight, *span) for each in self._triggers[text.lower()]]
            elif text:  # padding and truncation are state of the tokenizer, which threads would race to set
                found = self.tokenizer(
                    text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
                )
                for each, (start, end) in zip(found.input_ids, found.offset_mapping, strict=True):
                    yield [
                        Token(each, phrase.weight, at[offset + min(start, end - 1)], at[offset + end - 1] + 1)
                    ]
            offset += len(text)
