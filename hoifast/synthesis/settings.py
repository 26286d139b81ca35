"""What decides a data set's content. Nothing here imports torch."""

from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, PositiveInt

from hoifast.errors import InputError
from hoifast.request import InpaintRequest, Options

if TYPE_CHECKING:
    from hoifast.synthesis.labels import Target

SamplingName = Literal["inverse", "balanced", "uniform"]
PlacementName = Literal["box", "token", "prompt"]
SHARED_FIELDS = ("steps", "sampler", "guidance_scale", "control_scale", "negative_prompt", "fast")


class Settings(Options):
    seed: int = Field(default=0, ge=0, lt=2**63)
    sampling: SamplingName = "inverse"
    rare_below: PositiveInt | None = None  # draw only the categories with fewer source pairs
    give_up: PositiveInt = 30  # rejections in a row that end a category
    placement: PlacementName | None = None  # None: "box" with an adapter; without one there is none
    person_score: float = Field(default=0.5, gt=0, le=1)
    object_score: float = Field(default=0.45, gt=0, le=1)
    inpainting: dict[str, Any] = Field(default_factory=dict)  # SHARED_FIELDS, as `InpaintRequest` takes them

    def resolved(self, has_adapter: bool) -> Self:
        """With every default filled in, so that the data set records it."""
        if not has_adapter and (self.placement or "control_scale" in self.inpainting):
            option = "--placement" if self.placement else "--control-scale"
            raise InputError(f"{option} needs a ControlNet: give --adapter, or leave it out")
        if unknown := set(self.inpainting) - set(SHARED_FIELDS):
            raise InputError(f"inpainting takes {', '.join(SHARED_FIELDS)}, and not {min(unknown)!r}")
        request = InpaintRequest(prompt="", **self.inpainting)
        inpainting = {name: getattr(request, name) for name in SHARED_FIELDS}
        placement = self.placement or ("box" if has_adapter else None)
        return self.model_copy(update={"placement": placement, "inpainting": inpainting})

    def request(self, target: "Target", seed: int) -> InpaintRequest:
        place = {"object_box": target.object} if self.placement == "box" else {"placement": self.placement}
        boxes = target.person, target.object
        return InpaintRequest(
            prompt=target.prompt, object=target.name, boxes=boxes, seed=seed, **place, **self.inpainting
        )
