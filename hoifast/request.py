"""What a caller asks for, validated and immutable. Nothing here imports torch, so refusals are instant.

A request is plain data: equal requests make the same picture. A field whose default depends on the task or
the model holds None until `resolved` fills it, which the pipeline does before any work.
"""

import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypedDict, Unpack

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from hoifast.boxes import Box
from hoifast.errors import InputError, Option
from hoifast.presets import DETECTION_CONSTANTS, EXACT, FAST_SAMPLING, PRESETS, Guidance, PresetName

EngineName = Literal["auto", "torch", "triton", "trt", "openvino", "onnx"]
DtypeName = Literal["auto", "fp16", "bf16", "fp32"]
SamplerName = Literal[
    "ddim",
    "ddpm",
    "euler",
    "euler-a",
    "dpm++2m",
    "dpm++2m-karras",
    "euler-trailing",  # these three are for distilled models: Lightning, Turbo and LCM
    "euler-a-trailing",
    "lcm",
    "pipeline",  # the scheduler of a diffusers pipeline
]
MethodName = Literal["pibg+resample", "resample", "pibg", "pose", "boundary", "blur", "sag"]
InversionName = Literal["replay", "direct", "null-text"]
TaskName = Literal["generate", "refine", "inpaint"]
PromptSyntax = Literal["a1111", "plain"]
PlacementName = Literal["token", "prompt"]

DISTILLED: tuple[SamplerName, ...] = "euler-trailing", "euler-a-trailing", "lcm"  # Lightning, Turbo and LCM
MAX_PROMPT, MAX_SIDE, MAX_STEPS, MAX_ROUNDS, MAX_BOXES = 10_000, 2048, 200, 20, 256
OPEN: Any = None  # left to `resolved`. It is typed Any because the methods only see resolved requests


def _ordered(box: Box) -> Box:
    if not (box[0] < box[2] and box[1] < box[3]):
        given = ",".join(f"{x:g}" for x in box)
        raise ValueError(f"should be X1,Y1,X2,Y2 with X1 < X2 and Y1 < Y2, not {given}")
    return box


# A length bound also makes pydantic refuse text that is not Unicode, which no file could store.
Prompt = Annotated[str, Field(max_length=MAX_PROMPT)]
Side = Annotated[int, Field(ge=8, le=MAX_SIDE, multiple_of=8)]
Steps = Annotated[int, Field(ge=1, le=MAX_STEPS)]
MaskArea = Literal["opaque", "transparent"]
_MaskArea = Annotated[
    MaskArea | None,
    Field(description="Which part of a mask with transparency is meant. Strokes on a clear layer need it."),
]
_ImageSide = Annotated[Side | None, Field(description="In pixels, a multiple of 8. The model's by default.")]
Corners = Annotated[Box, AfterValidator(_ordered)]


class SamplingOptions(TypedDict, total=False):
    """The fields of `Sampling`, as keyword arguments. None means a field's default."""

    negative_prompt: str | None
    prompt_syntax: PromptSyntax | None
    seed: int | None
    steps: int | None
    sampler: SamplerName | None
    guidance_scale: float | None
    guidance_rescale: float | None
    fast: bool | None
    lora_set: str | None


class RequestOptions(SamplingOptions, total=False):
    """The fields of `Request`. `box` is short for one of `boxes`."""

    width: int | None
    height: int | None
    preset: PresetName | None
    guidance: Guidance | Mapping[str, Any] | None
    method: MethodName | None
    rounds: int | None
    min_gain: float | None
    inversion: InversionName | None
    strength: float | None
    candidates: int | None
    resample_steps: int | None
    resample_guidance_scale: float | None
    min_confidence: float | None
    faces: bool | None
    box: Sequence[float] | None
    boxes: Sequence[Sequence[float]] | None
    mask_area: MaskArea | None


class InpaintOptions(SamplingOptions, total=False):
    """The fields of `InpaintRequest`. `box` is short for one of `boxes`."""

    object: str | None
    box: Sequence[float] | None
    boxes: Sequence[Sequence[float]] | None
    mask_area: MaskArea | None
    invert_mask: bool | None
    object_box: Sequence[float] | None
    placement: PlacementName | None
    control_scale: float | None
    strength: float | None


class Options(BaseModel):
    """Immutable settings. A bad value raises `InputError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, **options: Any) -> None:
        try:
            super().__init__(**options)
        except ValidationError as error:
            raise refusal(error) from None


@dataclass(frozen=True)
class Repeats:
    """The picture that a request was read from, if any. Equality ignores it.

    With an `origin`, a setting that the model lacks is replaced, with a warning, and is not refused.
    """

    origin: Any = field(default=None, compare=False)  # its `Origin`
    notes: tuple[str, ...] = field(default=(), compare=False)  # what the request cannot repeat of it

    def differences(self, now: Any) -> list[str]:
        return [*self.notes, *(self.origin.differences(now) if self.origin else ())]


class Sampling(Options):
    """What every request has. None means a field's default."""

    DEFAULTS: ClassVar[dict[str, Any]] = {  # of the open fields, where nothing else decides them
        "prompt_syntax": "a1111",
        "steps": 50,
        "sampler": "ddim",
        "guidance_scale": 7.5,
        "guidance_rescale": 0.0,
    }

    prompt: Prompt = Field(description="What the picture shows.")
    negative_prompt: Prompt = Field(default="", description="What to steer away from.")
    prompt_syntax: PromptSyntax = Field(
        default=OPEN,
        description="a1111 reads (weights:1.3), BREAK and 225 tokens; plain reads 75 tokens as they are.",
    )
    seed: int = Field(
        default_factory=lambda: secrets.randbits(32),
        ge=0,
        lt=2**63,
        description="Fixes the noise. Random by default.",
    )
    steps: Steps = Field(default=OPEN, description="Denoising steps.")
    sampler: SamplerName = Field(default=OPEN, description="The solver that takes the steps.")
    guidance_scale: float = Field(
        default=OPEN, ge=0, le=100, description="Classifier-free guidance. At 1 or less there is none."
    )
    guidance_rescale: float = Field(
        default=OPEN, ge=0, le=1, description="How far to undo the contrast that guidance adds."
    )
    # It changes the defaults of other fields, and nothing else.
    fast: bool = Field(default=False, description="Trade exactness for speed: fewer steps and evaluations.")
    lora_set: str | None = Field(
        default=None, max_length=200, description="One of the LoRA sets that the model was loaded with."
    )

    _repeats: Repeats = Repeats()

    def __init__(self, prompt: str | None = None, **options: Any) -> None:
        super().__init__(prompt=prompt, **options)

    @property
    def repeats(self) -> Repeats:
        return self._repeats

    def repeating(self, origin: Any, notes: Iterable[str] = ()) -> Self:
        """A copy whose result says how its models differ from those of a picture's `origin`."""
        copy = self.model_copy()
        copy._repeats = Repeats(origin, tuple(notes))
        return copy

    @classmethod
    def batch(cls, prompts: Iterable[str], n: int = 1, **options: Any) -> list[Self]:
        """`n` requests for each prompt. Image k of the batch uses seed + k."""
        first = cls("", **options).seed
        texts = [prompt for prompt in prompts for _ in range(n)]
        return [cls(text, **options | {"seed": first + k}) for k, text in enumerate(texts)]

    @classmethod
    def from_stored(cls, fields: Mapping[str, Any]) -> Self:
        """A request in a file. What an earlier release did not store gets the value that it worked by."""
        schedule = {"guidance": EXACT | fields["guidance"]} if "guidance" in fields else {}
        return cls(**{"prompt_syntax": "plain", "guidance_rescale": 0, **fields, **schedule})

    @classmethod
    def of(cls, prompt: str | Self, options: Mapping[str, Any]) -> Self:
        if isinstance(prompt, cls):
            return prompt.replace(**options) if options else prompt
        return cls(prompt, **options)  # type: ignore[arg-type]

    def replace(self, **changes: Any) -> Self:
        """A changed copy. A field that holds its default follows a change of `fast` or of the preset."""
        options = self._kept(changes)
        if "box" in changes:
            options.pop("boxes", None)
        if changes.get("fast", self.fast) != self.fast:
            options |= {name: None for name in FAST_SAMPLING if options[name] == self._defaults()[name]}
        changed = type(self)(**options | changes)
        changed._repeats = self._repeats
        return changed

    def with_defaults(self, **defaults: Any) -> Self:
        """With these values, such as a model's own, in the fields that are still open."""
        changes = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return self.replace(**changes) if changes else self

    def resolved(self) -> Self:
        """With no open field left."""
        return self.with_defaults(**self._defaults())

    def _defaults(self) -> dict[str, Any]:
        return {**self.DEFAULTS, **(FAST_SAMPLING if self.fast else {})}

    def _kept(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that `replace` adds `changes` to."""
        return dict(self)

    @model_validator(mode="before")
    @classmethod
    def _without_shorthands(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        options = {name: value for name, value in given.items() if value is not None}
        if "box" in options:
            if options.get("boxes"):
                raise InputError("give either ", Option("box"), " or ", Option("boxes"), field="box")
            options["boxes"] = [options.pop("box")]
        return cls._with_implied(options)

    @classmethod
    def _with_implied(cls, options: dict[str, Any]) -> dict[str, Any]:
        return options


class Request(Sampling):
    """One image to generate or refine."""

    DEFAULTS = dict(
        Sampling.DEFAULTS, method="pibg+resample", rounds=3, preset="standard", inversion="replay"
    )

    width: _ImageSide = None
    height: _ImageSide = None
    method: MethodName = Field(
        default=OPEN,
        description="How to repair: by the paper's guidance (pibg), by resampling regions, by a round "
        "of guidance and then resampling, by one of the paper's ablations, or by its SAG baseline.",
    )
    rounds: int = Field(
        default=OPEN, ge=0, le=MAX_ROUNDS, description="The most rounds of repair; 0 is none."
    )
    min_gain: float = Field(default=0.01, description="A round that raises the score by less is the last.")

    # PIBG.
    preset: PresetName = Field(
        default=OPEN, description="PIBG's constants: the paper's, or its authors' code's."
    )
    guidance: Guidance = Field(default=Guidance(), description="Constants that replace the preset's.")
    inversion: InversionName = Field(
        default=OPEN, description="How PIBG recovers the sampling run of the last image."
    )

    # Resampling.
    strength: float = Field(
        default=0.6, ge=0.05, le=1, description="The most noise that a region gets. At 1 nothing is left."
    )
    candidates: int = Field(default=4, ge=1, le=16, description="Repaints to choose from, for each region.")
    resample_steps: Steps | None = Field(
        default=None, description="Denoising steps of a candidate. By default 12, or the model's own."
    )
    resample_guidance_scale: float | None = Field(
        default=None,
        ge=0,
        le=100,
        description="A candidate's guidance scale. By default the request's, or the model's own.",
    )
    min_confidence: float | None = Field(
        default=None,
        ge=0,
        le=1,
        description="Skip a limb if no view gives its middle or end joint this confidence. By default 0.15.",
    )
    faces: bool = Field(default=False, description="Try faces too. By default no face is repainted.")
    boxes: tuple[Corners, ...] = Field(
        default=(),
        max_length=MAX_BOXES,
        description="What is broken in a photo, as X1,Y1,X2,Y2 in its pixels. By default hoifast finds it.",
    )
    mask_area: _MaskArea = None

    if TYPE_CHECKING:  # type checkers would make one up from the fields

        def __init__(self, prompt: str | None = None, **options: Unpack[RequestOptions]) -> None: ...
        def replace(self, *, prompt: str = ..., **changes: Unpack[RequestOptions]) -> Self: ...  # type: ignore[override]
        @classmethod
        def batch(  # type: ignore[override]
            cls, prompts: Iterable[str], n: int = 1, **options: Unpack[RequestOptions]
        ) -> list[Self]: ...

    @property
    def candidate_sampler(self) -> SamplerName:
        return self.sampler if self.sampler in DISTILLED else "dpm++2m"

    @property
    def guided_rounds(self) -> int:
        """How many of `rounds` are PIBG's. They come first, and the others resample."""
        return min(self.rounds, {"resample": 0, "pibg+resample": 1}.get(self.method, self.rounds))

    @property
    def resamples(self) -> bool:
        return self.rounds > self.guided_rounds

    def for_refining(self) -> Self:
        """With the defaults for a photo: it is resampled, unless an option asks for the paper's way."""
        if self.width or self.height:
            raise InputError("a refined picture keeps its own size: give no width or height", field="width")
        if self.method == "sag":
            raise InputError("SAG has no rounds, so it cannot refine: use another method", field="method")
        method = self.method or ("pibg" if self._asks_for_pibg else "resample")
        if method == "resample":  # with no draft, the sampling options are the candidates'
            return self.with_defaults(
                method=method, resample_steps=self.steps, resample_guidance_scale=self.guidance_scale
            )
        inversion: InversionName = "null-text" if self.inversion == "null-text" else "direct"
        return self.replace(method=method, inversion=inversion)  # a photo has no sampling run to replay

    def _defaults(self) -> dict[str, Any]:
        defaults = super()._defaults()
        if self.fast and not self._asks_for_pibg:
            defaults["method"] = "resample"
        if self.method == "sag":
            defaults["rounds"] = 0
        elif self.guidance.degraded_prompt == "conditional":
            defaults["rounds"] = 1
        return defaults

    @property
    def _asks_for_pibg(self) -> bool:
        """Whether it has an option that only PIBG reads. Resampling does not know an animal's joints."""
        constants = self._own_constants.keys() - DETECTION_CONSTANTS
        return bool(self.preset or self.inversion or constants) or "animal" in self.guidance.parts

    def resolved(self) -> Self:
        request = super().resolved()
        guidance = request.guidance
        schedule = {name: each for name, each in request._schedule.items() if getattr(guidance, name) is None}
        return request.model_copy(update={"guidance": guidance.model_copy(update=schedule)})

    @property
    def _schedule(self) -> dict[str, Any]:
        """Which steps are guided, unless `guidance` says so."""
        cheap = self.fast or self.method == "pibg+resample"
        return self.guidance.cheap_schedule(self.sampler) if cheap else EXACT

    @property
    def _own_constants(self) -> dict[str, Any]:
        """Those of `guidance` that differ from the preset's."""
        usual = _constants(self.preset)
        return {name: each for name, each in self.guidance if each != usual[name]}

    def _kept(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """A schedule that is the default one is opened again when an option that decided it changes."""
        constants, deciding = self._own_constants, changes.keys() & {"method", "fast", "preset", "sampler"}
        is_default = self.method and self.sampler and self._schedule.items() <= constants.items()
        if is_default and any(changes[name] != getattr(self, name) for name in deciding):
            constants = {name: each for name, each in constants.items() if name not in EXACT}
        return dict(self) | {"guidance": constants}

    @classmethod
    def _with_implied(cls, options: dict[str, Any]) -> dict[str, Any]:
        if options.get("inversion", "replay") != "replay":
            options.setdefault("sampler", "ddim")
        changes = options.get("guidance", {})
        if isinstance(changes, Guidance):
            changes = changes.model_dump(exclude_unset=True)
        if isinstance(changes, dict):
            options["guidance"] = _constants(options.get("preset")) | changes
            if changes.keys() - DETECTION_CONSTANTS and changes.keys() != Guidance.model_fields.keys():
                options.setdefault("preset", "standard")  # giving one of PIBG's constants asks for PIBG
        return options

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.method == "sag" and self.rounds:
            raise ValueError("SAG guides a single pass and has no rounds: leave rounds out")
        only_guides = self.method not in (None, "resample", "pibg+resample")
        if only_guides and self.guidance.degraded_prompt == "conditional" and (self.rounds or 0) > 1:
            raise ValueError(
                f"the released guidance runs one round, not {self.rounds}, because it would weaken the "
                "prompt again in each: use the standard preset for more"
            )
        if self.inversion in ("direct", "null-text") and self.sampler != "ddim":
            raise ValueError(f"{self.inversion} inversion needs the ddim sampler, not {self.sampler}")
        return self


class InpaintRequest(Sampling):
    """The settings of one inpainting. Boxes are in the photo's pixels, and end before X2 and Y2."""

    DEFAULTS = dict(Sampling.DEFAULTS, steps=45, sampler="ddpm", strength=1.0)

    object: str | None = Field(
        default=None,
        max_length=200,
        pattern=r"\S",
        description="The name of what to put there: the ControlNet's prompt.",
    )
    boxes: tuple[Corners, ...] = Field(
        default=(), max_length=MAX_BOXES, description="What to repaint, as X1,Y1,X2,Y2, in place of a mask."
    )
    mask_area: _MaskArea = None
    invert_mask: bool = Field(default=False, description="Repaint what the mask or the boxes leave out.")
    object_box: Corners | None = Field(default=None, description="Where the object goes, as X1,Y1,X2,Y2.")
    placement: PlacementName | None = Field(
        default=None,
        description="Which attention places the object: that of its tokens in the prompt, or of a prompt "
        "of its own. By default its box or mask, else token.",
    )
    control_scale: float = Field(default=0.9, ge=0, le=10, description="The ControlNet's strength.")
    strength: float = Field(
        default=OPEN,
        ge=0.05,
        le=1,
        description="How much of what is there gives way to noise. That share of the steps is taken.",
    )

    if TYPE_CHECKING:

        def __init__(self, prompt: str | None = None, **options: Unpack[InpaintOptions]) -> None: ...
        def replace(self, *, prompt: str = ..., **changes: Unpack[InpaintOptions]) -> Self: ...  # type: ignore[override]

    def object_span(self) -> tuple[int, int]:
        """Where the prompt last names the object, in characters."""
        words = map(re.escape, (self.object or "").replace("_", " ").split())
        pattern = r"(?<![A-Za-z0-9])" + r"[\s_-]+".join(words) + r"(?:e?s)?(?![A-Za-z0-9])"
        if not (matches := list(re.finditer(pattern, self.prompt, re.IGNORECASE))):
            cause = f"Token-Attention reads the object in the prompt, which does not name {self.object!r:.60}"
            raise InputError(cause, ": add it there, or use ", Option("placement", "prompt"), field="object")
        return matches[-1].span()


def checked_sizes(sizes: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Each (width, height), if a request could have it."""
    listed = [(width, height) for width, height in sizes]
    for width, height in listed:
        Request("", width=width, height=height)
    return listed


def _constants(preset: object) -> dict[str, Any]:
    return next((each for name, each in PRESETS.items() if name == preset), Guidance()).model_dump()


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
    if problem["type"] == "string_too_long":
        length, limit = len(problem["input"]), problem["ctx"]["max_length"]
        return InputError(Option(name), f" has {length:,} characters, and the limit is {limit:,}")
    if problem["type"] == "missing":
        return InputError(Option(name), " is needed")
    return InputError(Option(name), f" {problem['msg'].removeprefix('Input ')}, not {problem['input']!r:.60}")
