"""Which models made a picture, and how other models differ from them."""

from collections.abc import Iterator
from itertools import zip_longest
from pathlib import PureWindowsPath
from typing import Self

from pydantic import BaseModel, ConfigDict

from hoifast import __version__
from hoifast.request import TaskName


class Origin(BaseModel):
    """Files go by name and hash alone, so that a shared picture shows no one's folders."""

    model_config = ConfigDict(frozen=True)

    task: TaskName = "generate"
    model: str
    revision: str | None = None  # the commit of a hub model
    model_hash: str | None = None  # of a local one. The hashes of single files are A1111's
    loras: tuple[tuple[str, float], ...]
    lora_hashes: tuple[str | None, ...] = ()
    vae: str | None = None  # if it is not the checkpoint's own
    vae_hash: str | None = None
    clip_skip: int | None = None
    embeddings: tuple[tuple[str, str], ...] = ()  # each word, and its file's hash
    adapter: str | None = None
    adapter_lora: float | None = None
    job_hash: str | None = None  # of the input, options and models: it marks a picture of a folder as done
    engine: str
    dtype: str
    release: str = __version__

    @property
    def is_own(self) -> bool:
        """Whether hoifast made the picture: no other program states a precision."""
        return bool(self.dtype)

    def differences(self, now: Self) -> Iterator[str]:
        """A sentence for each thing that `now` has otherwise. Hashes decide where both have one."""

        def was(then: str, instead: str) -> str:
            return f"The picture was made with {then}, and this one with {instead}."

        models = [(each.model, each.revision or each.model_hash) for each in (self, now)]
        if not self.has_model_of(now):
            yield was(f"the model {_label(*models[0])}", _label(*models[1]))
        vaes = [(each.vae or "of the checkpoint", each.vae_hash) for each in (self, now)]
        if not _same(*vaes):
            yield was(f"the VAE {_label(*vaes[0])}", f"the VAE {_label(*vaes[1])}")
        unmatched = now._scaled_loras()
        for lora, scale in self._scaled_loras():
            if twin := next((each for each in unmatched if _same(lora, each[0]) and scale == each[1]), None):
                unmatched.remove(twin)
            else:
                yield f"The picture was made with the LoRA {_label(*lora)} at {scale:g}, and this one is not."
        for lora, scale in unmatched:
            yield f"This one has the LoRA {_label(*lora)} at {scale:g}, and the picture had not."
        for word in (each for each in self.embeddings if not any(_same(each, own) for own in now.embeddings)):
            yield f"The picture was made with the embedding {_label(*word)}, which is not loaded."
        if (self.clip_skip or 1) != (now.clip_skip or 1):
            yield was(f"a CLIP skip of {self.clip_skip or 1}", str(now.clip_skip or 1))
        if (self.adapter, self.adapter_lora) != (now.adapter, now.adapter_lora):
            then, instead = (
                f"{each.adapter or 'none'} (its LoRA at {each.adapter_lora or 0:g})" for each in (self, now)
            )
            yield was(f"the adapter {then}", instead)
        if self.dtype and self.dtype != now.dtype:
            yield was(self.dtype, f"{now.dtype}, so details may differ")

    def has_model_of(self, now: Self) -> bool:
        """As far as is known: a recipe may name no model."""
        mine, other = ((each.model, each.revision or each.model_hash) for each in (self, now))
        return not any(mine) or _same(mine, other)

    def loras_missing_from(self, now: Self) -> list[tuple[str, float]]:
        loaded = [lora for lora, _ in now._scaled_loras()]
        return [(lora[0], at) for lora, at in self._scaled_loras() if not any(_same(lora, x) for x in loaded)]

    def _scaled_loras(self) -> list[tuple[tuple[str, str | None], float]]:
        hashed = zip_longest(self.loras, self.lora_hashes[: len(self.loras)])
        return [((name, digest), scale) for (name, scale), digest in hashed if scale]


def stem(name: str) -> str:
    """As A1111 calls a file."""
    return name.removesuffix(".safetensors")


def _same(first: tuple[str, str | None], second: tuple[str, str | None]) -> bool:
    (name, digest), (other_name, other_digest) = first, second
    if digest and other_digest:  # programs cut them at different lengths
        return digest.startswith(other_digest) or other_digest.startswith(digest)
    return _base(name) == _base(other_name)


def _base(name: str) -> str:
    """ComfyUI names a file with its subfolder."""
    return stem(PureWindowsPath(name).name).lower()


def _label(name: str, digest: str | None) -> str:
    return f"{name} [{digest[:12]}]" if digest else name
