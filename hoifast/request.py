"""What a caller asks for, validated and immutable. Nothing here imports torch, so refusals are instant."""

import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypedDict

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from hoifast.boxes import Box
from hoifast.errors import InputError, Option
from hoifast.presets import FAST_GUIDANCE, FAST_SAMPLING, PRESETS, Guidance, PresetName

EngineName = Literal["auto", "torch", "triton", "trt", "onnx"]
DtypeName = Literal["auto", "fp16", "bf16", "fp32"]
SamplerName = Literal["ddim", "ddpm", "euler", "euler-a", "dpm++2m", "dpm++2m-karras"]
MethodName = Literal["pibg", "pose", "boundary", "blur", "sag"]
InversionName = Literal["replay", "direct", "null-text"]
TaskName = Literal["generate", "refine", "inpaint"]
PlacementName = Literal["token", "prompt"]

MAX_PROMPT, MAX_SIDE, MAX_STEPS, MAX_ROUNDS, MAX_BOXES = 10_000, 2048, 200, 20, 256


def _within_limit(text: str) -> str:
    if len(text) > MAX_PROMPT:
        raise ValueError(f"has {len(text):,} characters, and the limit is {MAX_PROMPT:,}")
    return text


def _ordered(box: Box) -> Box:
    if not (box[0] < box[2] and box[1] < box[3]):
        raise ValueError(
            f"should be X1,Y1,X2,Y2 with X1 < X2 and Y1 < Y2, not {','.join(f'{x:g}' for x in box)}"
        )
    return box


# Any length bound makes pydantic refuse text that is not Unicode, which no file could store.
Prompt = Annotated[str, Field(min_length=0), AfterValidator(_within_limit)]
Side = Annotated[int, Field(ge=8, le=MAX_SIDE, multiple_of=8)]
Steps = Annotated[int, Field(ge=1, le=MAX_STEPS)]
_FLAG = TypeAdapter(bool)
Corners = Annotated[Box, AfterValidator(_ordered)]


class SamplingOptions(TypedDict, total=False):
    """The fields of `Sampling`, as keyword arguments. None means a field's default."""

    negative_prompt: str | None
    seed: int | None
    steps: int | None
    sampler: SamplerName | None
    guidance_scale: float | None
    fast: bool | None


class RequestOptions(SamplingOptions, total=False):
    """The fields of `Request`."""

    width: int | None
    height: int | None
    preset: PresetName | None
    guidance: Guidance | Mapping[str, Any] | None
    method: MethodName | None
    rounds: int | None
    min_gain: float | None
    inversion: InversionName | None


class InpaintOptions(SamplingOptions, total=False):
    """The fields of `InpaintRequest`. `box` is short for one of `boxes`."""

    object: str | None
    box: Sequence[float] | None
    boxes: Sequence[Sequence[float]] | None
    invert_mask: bool | None
    object_box: Sequence[float] | None
    placement: PlacementName | None
    control_scale: float | None


class Options(BaseModel):
    """Immutable settings. A bad value raises `InputError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            raise refusal(error) from None


class Sampling(Options):
    """What every request has. None means a field's default."""

    FAST: ClassVar[Mapping[str, Any]] = FAST_SAMPLING

    prompt: Prompt
    negative_prompt: Prompt = ""
    seed: int = Field(default_factory=lambda: secrets.randbits(32), ge=0, lt=2**63)
    steps: Steps = 50
    sampler: SamplerName = "ddim"
    guidance_scale: float = Field(default=7.5, ge=1, le=100)
    fast: bool = False  # it changes the defaults of other fields, and nothing else

    def __init__(self, prompt: str | None = None, **options: Any) -> None:
        super().__init__(prompt=prompt, **options)

    @classmethod
    def batch(cls, prompts: Iterable[str], n: int = 1, **options: Any) -> list[Self]:
        """`n` requests for each prompt. Image k of the batch uses seed + k."""
        first = cls("", **options).seed
        texts = [prompt for prompt in prompts for _ in range(n)]
        return [cls(text, **options | {"seed": first + k}) for k, text in enumerate(texts)]

    @classmethod
    def of(cls, prompt: str | Self, options: Mapping[str, Any]) -> Self:
        if isinstance(prompt, cls):
            return prompt.replace(**options) if options else prompt
        return cls(prompt, **options)  # type: ignore[arg-type]

    def replace(self, **changes: Any) -> Self:
        """A changed copy. What was left at its default follows a change of `fast` or of the preset."""
        options = self._chosen()
        if "box" in changes:
            options.pop("boxes", None)
        if changes.get("fast", self.fast) != self.fast:
            for name, value in self.FAST.items():
                if options[name] == (value if self.fast else type(self).model_fields[name].default):
                    del options[name]
        return type(self)(**options | changes)

    def _chosen(self) -> dict[str, Any]:
        return dict(self)

    @model_validator(mode="before")
    @classmethod
    def _fill(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return cls._with_defaults({name: value for name, value in given.items() if value is not None})

    @classmethod
    def _with_defaults(cls, options: dict[str, Any]) -> dict[str, Any]:
        """Adds the defaults that depend on other fields."""
        return {**cls.FAST, **options} if _is_fast(options) else options


class Request(Sampling):
    """One image to generate or refine."""

    width: Side | None = None  # None: the model's own size
    height: Side | None = None
    preset: PresetName = "standard"
    guidance: Guidance = Guidance()  # the preset's constants, with those that are given replaced
    method: MethodName = "pibg"
    rounds: int = Field(default=3, ge=0, le=MAX_ROUNDS)  # 1 by default under `released`, 0 for SAG
    min_gain: float = 0.01  # a round that raises the score by less is the last
    inversion: InversionName = "replay"

    if TYPE_CHECKING:  # type checkers would make one up from the fields

        def __init__(self, prompt: str | None = None, **options: Any) -> None: ...

    def for_refining(self) -> Self:
        """An outside picture has no run to replay, so its default is direct inversion."""
        if self.width or self.height:
            raise InputError("a refined picture keeps its own size: leave width and height out")
        if self.method == "sag":
            raise InputError("SAG has no rounds, so it cannot refine a picture: use another method")
        if self.inversion != "replay":
            return self
        from_fast = self.fast and self.sampler == self.FAST["sampler"]
        return self.replace(inversion="direct", sampler="ddim" if from_fast else self.sampler)

    def _chosen(self) -> dict[str, Any]:
        usual = _constants(self.preset, self.fast)
        return dict(self) | {"guidance": {name: each for name, each in self.guidance if each != usual[name]}}

    @classmethod
    def _with_defaults(cls, options: dict[str, Any]) -> dict[str, Any]:
        if options.get("inversion", "replay") != "replay":
            options.setdefault("sampler", "ddim")
        changes = options.get("guidance", {})
        if isinstance(changes, Guidance):
            changes = changes.model_dump(exclude_unset=True)
        if isinstance(changes, dict):
            options["guidance"] = _constants(options.get("preset"), _is_fast(options)) | changes
            if options.get("method") == "sag":
                options.setdefault("rounds", 0)
            elif options["guidance"]["degraded_prompt"] == "conditional":
                options.setdefault("rounds", 1)
        return super()._with_defaults(options)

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


class InpaintRequest(Sampling):
    """One inpainting, but for its pictures. Boxes are in the photo's pixels, and end before X2 and Y2."""

    steps: Steps = 45
    sampler: SamplerName = "ddpm"
    object: str | None = Field(default=None, max_length=200, pattern=r"\S")  # the ControlNet's prompt
    boxes: tuple[Corners, ...] = Field(default=(), max_length=MAX_BOXES)  # to repaint, in place of a mask
    invert_mask: bool = False
    object_box: Corners | None = None
    placement: PlacementName | None = None  # None: the object's box or mask if there is one, else "token"
    control_scale: float = Field(default=0.9, ge=0, le=10)

    if TYPE_CHECKING:

        def __init__(self, prompt: str | None = None, **options: Any) -> None: ...

    def object_span(self) -> tuple[int, int]:
        """Where the prompt last names the object, in characters."""
        words = map(re.escape, (self.object or "").replace("_", " ").split())
        pattern = r"(?<![A-Za-z0-9])" + r"[\s_-]+".join(words) + r"(?:e?s)?(?![A-Za-z0-9])"
        if not (matches := list(re.finditer(pattern, self.prompt, re.IGNORECASE))):
            raise InputError(
                f"Token-Attention reads the object in the prompt, which does not name {self.object!r:.60}: "
                "add it there, or use --placement prompt"
            )
        return matches[-1].span()

    @classmethod
    def _with_defaults(cls, options: dict[str, Any]) -> dict[str, Any]:
        if "box" in options:
            if options.get("boxes"):
                raise ValueError("give either box or boxes")
            options["boxes"] = [options.pop("box")]
        return super()._with_defaults(options)


def checked_sizes(sizes: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Each (width, height), if a request could have it."""
    listed = [(width, height) for width, height in sizes]
    for width, height in listed:
        Request("", width=width, height=height)
    return listed


def _is_fast(options: Mapping[str, Any]) -> bool:
    try:
        return _FLAG.validate_python(options.get("fast", False))
    except ValidationError:
        return False  # the field itself refuses it


def _constants(preset: object, fast: bool) -> dict[str, Any]:
    named = next((each for name, each in PRESETS.items() if name == preset), Guidance())
    return named.model_dump() | (FAST_GUIDANCE if fast else {})


def refusal(error: ValidationError) -> InputError:
    """Its first problem, in one line."""
    problem = error.errors()[0]
    name = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return InputError(f"there is no option {name!r}", field=name)
    if problem["type"] == "value_error":
        cause = problem["ctx"]["error"]
        if isinstance(cause, InputError):
            return cause
        return InputError(Option(name), f" {cause}") if name else InputError(str(cause))
    if problem["type"] == "missing":
        return InputError(Option(name), " is needed")
    return InputError(Option(name), f" {problem['msg'].removeprefix('Input ')}, not {problem['input']!r:.60}")
