"""The constants of pose and interaction boundary guidance (PIBG), and the two named sets of them."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

PresetName = Literal["standard", "released"]
PartName = Literal["body", "hands", "animal"]


class Guidance(BaseModel):
    """The defaults are the `standard` preset. Lengths are in pixels of a 512×512 image."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # What is looked at.
    box_score: float = Field(default=0.5, ge=0, le=1)
    parts: tuple[PartName, ...] = Field(default=("body",), min_length=1)  # whose joints make the pose map
    people: Literal["all", "first"] = "all"
    objects: Literal["named", "all"] = "named"

    # Contacts: the closest (joint, contour point) pairs.
    contact_pairs: int = Field(default=4, ge=1, le=64)
    contact_confidence: float | None = 0.3  # None: every joint
    contour_points: int | None = Field(default=64, ge=1, le=4096)  # None: every vertex
    contact_power: float = Field(default=2.0, ge=0, le=8)  # a contact weighs distance ** -power

    # Attention maps and their masks.
    confidence_band: tuple[float, float] = (0.4, 0.7)
    hand_confidence: float = 0.7  # hands score low, so their band is everything up to this
    pose_variance: float = Field(default=2000.0, gt=0)
    interaction_variance: float = Field(default=1000.0, gt=0)
    threshold: float = Field(default=0.6, ge=0)
    threshold_swing: float = Field(default=0.6, ge=0)

    # The guided step.
    blur_size: int = Field(default=9, ge=1, le=31)
    blur_sigma: float = Field(default=1.0, gt=0)
    pose_scale: float = Field(default=1.0, ge=0)
    interaction_scale: float = Field(default=1.0, ge=0)
    degraded_prompt: Literal["unconditional", "conditional"] = "unconditional"
    sag_scale: float = Field(default=0.75, ge=0)  # only the SAG baseline reads it

    # Approximations.
    merge_degraded: bool = False  # one evaluation, at the weighted mean of the two degraded latents
    guided_share: float = Field(default=1.0, gt=0, le=1)  # of the steps, from the first

    @field_validator("blur_size")
    @classmethod
    def _blur_has_a_centre(cls, size: int) -> int:
        if size % 2 == 0:
            raise ValueError("should be odd")
        return size

    @model_validator(mode="after")
    def _band_is_ordered(self) -> Self:
        low, high = self.confidence_band
        if not 0 < low <= high:
            raise ValueError(f"confidence_band should have 0 < low <= high, not ({low}, {high})")
        return self


PRESETS: dict[PresetName, Guidance] = {
    "standard": Guidance(),
    "released": Guidance(
        people="first",
        objects="all",
        contact_pairs=3,
        contact_confidence=None,
        contour_points=None,
        contact_power=1.0,
        pose_scale=3.0,
        degraded_prompt="conditional",
    ),
}

# The defaults under `fast`.
FAST_SAMPLING: dict[str, Any] = {"sampler": "dpm++2m-karras", "steps": 12}
FAST_GUIDANCE: dict[str, Any] = {"merge_degraded": True}
