"""What a caller asks for, validated and immutable. Nothing here imports torch, so refusals are instant."""

import secrets
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from .errors import InputError
from .presets import PRESETS, Guidance, PresetName

EngineName = Literal["auto", "torch", "triton", "trt", "onnx"]
DtypeName = Literal["auto", "fp16", "bf16", "fp32"]
SamplerName = Literal["ddim", "ddpm", "euler", "euler-a", "dpm++2m", "dpm++2m-karras"]
MethodName = Literal["pibg", "pose", "boundary", "blur", "sag"]
InversionName = Literal["replay", "direct", "null-text"]

MAX_PROMPT, MAX_SIDE, MAX_STEPS, MAX_ROUNDS = 10_000, 2048, 200, 20


def _within_limit(text: str) -> str:
    if len(text) > MAX_PROMPT:
        raise ValueError(f"has {len(text):,} characters, and the limit is {MAX_PROMPT:,}")
    return text


# Any length bound makes pydantic refuse text that is not Unicode, which no file could store.
Prompt = Annotated[str, Field(min_length=0), AfterValidator(_within_limit)]
Side = Annotated[int, Field(ge=8, le=MAX_SIDE, multiple_of=8)]


class Request(BaseModel):
    """One image. A bad value raises `InputError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    prompt: Prompt
    negative_prompt: Prompt = ""
    seed: int = Field(default_factory=lambda: secrets.randbits(32), ge=0, lt=2**63)
    width: Side | None = None  # None: the model's own size
    height: Side | None = None
    steps: int = Field(default=50, ge=1, le=MAX_STEPS)
    sampler: SamplerName = "ddim"
    guidance_scale: float = Field(default=7.5, ge=1, le=100)
    preset: PresetName = "standard"
    guidance: Guidance = Guidance()  # the preset's constants, with those that are given replaced
    method: MethodName = "pibg"
    rounds: int = Field(default=3, ge=0, le=MAX_ROUNDS)  # 1 by default under `released`, 0 for SAG
    min_gain: float = 0.01  # a round that raises the score by less is the last
    inversion: InversionName = "replay"

    def __init__(self, prompt: str | None = None, **options: Any) -> None:
        try:
            super().__init__(prompt=prompt, **options)
        except ValidationError as error:
            raise InputError(_describe(error)) from None

    @classmethod
    def batch(cls, prompts: Iterable[str], n: int = 1, **options: Any) -> list[Self]:
        """`n` requests for each prompt. Image k of the batch uses seed + k."""
        first = cls("", **options).seed
        texts = [prompt for prompt in prompts for _ in range(n)]
        return [cls(text, **options | {"seed": first + k}) for k, text in enumerate(texts)]

    def replace(self, **changes: Any) -> Self:
        """A changed copy. Constants that were not overridden follow a change of preset."""
        own = {name: value for name, value in self.guidance if value != getattr(PRESETS[self.preset], name)}
        options: dict[str, Any] = dict(self) | {"guidance": own} | changes
        return type(self)(**options)

    def for_refining(self) -> Self:
        """An outside picture has no run to replay, so its default is direct inversion."""
        if self.width or self.height:
            raise InputError("a refined picture keeps its own size: leave width and height out")
        if self.method == "sag":
            raise InputError("SAG has no rounds, so it cannot refine a picture: use another method")
        return self.replace(inversion="direct") if self.inversion == "replay" else self

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: dict[str, Any]) -> dict[str, Any]:
        """None means the default, and the defaults of `guidance` and `rounds` follow the other fields."""
        options = {name: value for name, value in given.items() if value is not None}
        preset = next((each for name, each in PRESETS.items() if name == options.get("preset")), Guidance())
        changes = options.get("guidance", {})
        if isinstance(changes, Guidance):
            changes = changes.model_dump(exclude_unset=True)
        if isinstance(changes, dict):
            options["guidance"] = preset.model_dump() | changes
            if options.get("method") == "sag":
                options.setdefault("rounds", 0)
            elif options["guidance"]["degraded_prompt"] == "conditional":
                options.setdefault("rounds", 1)
        return options

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.method == "sag" and self.rounds:
            raise ValueError("SAG guides a single pass and has no rounds: leave rounds out")
        if self.guidance.degraded_prompt == "conditional" and self.rounds > 1:
            raise ValueError(
                f"the released guidance runs one round, not {self.rounds}, because it would weaken the "
                "prompt again in each: use the standard preset for more"
            )
        if self.inversion != "replay" and self.sampler != "ddim":
            raise ValueError(f"{self.inversion} inversion needs the ddim sampler, not {self.sampler}")
        return self


def _describe(error: ValidationError) -> str:
    problem = error.errors()[0]
    name = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return f"there is no option {name!r}"
    if problem["type"] == "value_error":
        return f"{name} {problem['ctx']['error']}".strip()
    if problem["type"] == "missing":
        return f"{name} is needed"
    return f"{name} {problem['msg'].removeprefix('Input ')}, not {problem['input']!r:.60}"
