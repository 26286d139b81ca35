"""What decides a data set's content. Nothing here imports torch."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from hoifast.data.categories import CATEGORIES
from hoifast.errors import InputError, Option
from hoifast.request import InpaintRequest, Options

SamplingName = Literal["inverse", "balanced", "uniform"]
PlacementName = Literal["box", "token", "prompt"]
ImageFormat = Literal["png", "jpeg"]
SHARED_FIELDS = (
    "steps",
    "sampler",
    "guidance_scale",
    "control_scale",
    "negative_prompt",
    "prompt_syntax",
    "fast",
)
BY_NAME = {f"{each.verb}_{each.object}".replace(" ", "_"): each for each in CATEGORIES}


class Settings(Options):
    seed: int = Field(default=0, ge=0, lt=2**63)
    sampling: SamplingName = "inverse"
    category: tuple[str, ...] = ()  # draw only these, named as "ride_horse"; by default, all that have pairs
    rare_below: PositiveInt | None = None  # draw only the categories with fewer source pairs
    with_no_interaction: bool = False
    max_per_source: NonNegativeInt = 50  # accepted images of one photo; 0: no limit
    borrow_below: NonNegativeInt = 10  # a category with fewer photos also uses other photos of its object
    vary_layout: bool = True  # mirror, scale and shift the pair when a photo is used again
    give_up: PositiveInt = 30  # rejections in a row that end a category
    placement: PlacementName | None = None  # None: "box" with an adapter; without one there is none
    person_score: float = Field(default=0.5, gt=0, le=1)
    object_score: float = Field(default=0.45, gt=0, le=1)
    verb_score: float | None = Field(default=None, ge=0, le=1)  # None: the scorer's threshold, if it has one
    image_format: ImageFormat = "png"
    inpainting: dict[str, Any] = Field(default_factory=dict)  # SHARED_FIELDS, as `InpaintRequest` takes them

    @field_validator("category")
    @classmethod
    def _known_categories(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        names = {"_".join(name.lower().replace(":", " ").split()) for name in given}
        if unknown := names - BY_NAME.keys():
            raise ValueError(
                f"{min(unknown)!r:.60} is not in HICO-DET: write VERB_OBJECT, such as ride_horse"
            )
        return tuple(sorted(names))

    def resolved(self, has_adapter: bool) -> Self:
        """With every default filled in, so that the data set records it."""
        if not has_adapter and (self.placement or "control_scale" in self.inpainting):
            option = Option("placement" if self.placement else "control_scale")
            raise InputError(option, " needs a ControlNet: give ", Option("adapter"), ", or leave it out")
        if unknown := set(self.inpainting) - set(SHARED_FIELDS):
            raise InputError(Option("inpainting"), f" takes {', '.join(SHARED_FIELDS)}, not {min(unknown)!r}")
        request = InpaintRequest(prompt="", **self.inpainting).resolved()
        inpainting = {name: getattr(request, name) for name in SHARED_FIELDS}
        placement = self.placement or ("box" if has_adapter else None)
        return self.model_copy(update={"placement": placement, "inpainting": inpainting})
