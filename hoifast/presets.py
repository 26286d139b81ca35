"""The constants of the two repairs: PIBG's named sets, and what a model says of how to resample with it."""

import math
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from hoifast.errors import InputError

PresetName = Literal["standard", "released", "benchmark"]
PartName = Literal["body", "hands", "animal"]
Band = tuple[float, float]

WEAK_BAND = (0.4, 0.7)  # RTMPose's. It also puts cropped and hidden joints in the frame, with less
DETECTION_CONSTANTS = {"box_score", "parts", "objects"}  # resampling reads these too; the rest are PIBG's

ANCESTRAL = "ddpm", "euler-a", "euler-a-trailing", "lcm"  # the samplers that add noise in each step
EXACT: dict[str, Any] = {"merge_degraded": False, "skipped_share": 0.0, "guided_steps": 200}


class Guidance(BaseModel):
    """The defaults are the `standard` preset. Lengths are in pixels of a 512×512 image."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # What is detected.
    box_score: float = Field(
        default=0.5, ge=0, le=1, description="The least score of a detection that counts."
    )
    parts: tuple[PartName, ...] = Field(
        default=("body",), min_length=1, description="Whose joints are repaired."
    )
    people: Literal["all", "first"] = Field(
        default="all", description="Who is guided: everyone, or the surest person."
    )
    objects: Literal["named", "all"] = Field(
        default="named", description="The object: the one that the prompt names, or all things."
    )

    # Contacts: the closest (joint, contour point) pairs.
    contact_pairs: int = Field(default=4, ge=1, le=64, description="How many closest pairs are contacts.")
    contact_confidence: float | None = Field(
        default=0.3, description="The least confidence of a joint that can touch; null for any."
    )
    contour_points: int | None = Field(
        default=64, ge=1, le=4096, description="Points on the object's contour; null for every vertex."
    )
    contact_power: float = Field(default=2.0, ge=0, le=8, description="A contact weighs distance ** -power.")

    # Attention maps and their masks.
    confidence_band: Band = Field(
        default=WEAK_BAND, description="The confidences of the joints that are guided."
    )
    hand_confidence: float = Field(
        default=0.7, description="A hand's joints are guided up to this confidence."
    )
    pose_variance: float = Field(
        default=2000.0, gt=0, description="Of each joint's Gaussian in the pose map."
    )
    interaction_variance: float = Field(default=1000.0, gt=0, description="Of each contact's Gaussian.")
    threshold: float = Field(default=0.6, ge=0, description="A map is masked where it is over this.")
    threshold_swing: float = Field(
        default=0.6, ge=0, description="How far the threshold rises over the steps."
    )

    # The guided step.
    blur_size: int = Field(default=9, ge=1, le=31, description="The blur's odd width, in latent pixels.")
    blur_sigma: float = Field(default=1.0, gt=0, description="The blur's standard deviation.")
    pose_scale: float = Field(default=1.0, ge=0, description="The strength of pose guidance.")
    interaction_scale: float = Field(default=1.0, ge=0, description="The strength of interaction guidance.")
    degraded_prompt: Literal["unconditional", "conditional"] = Field(
        default="unconditional", description="The prompt that the blurred latents get."
    )
    sag_scale: float = Field(default=0.75, ge=0, description="The strength of the SAG baseline.")

    # The schedule. A request decides what is None: `EXACT`, or `cheap_schedule`.
    merge_degraded: bool | None = Field(default=None, description="Evaluate the two blurred latents as one.")
    skipped_share: float | None = Field(
        default=None, ge=0, lt=1, description="The share of steps that pass before guidance starts."
    )
    guided_share: float = Field(default=1.0, gt=0, le=1, description="The share after which it ends.")
    guided_steps: int | None = Field(
        default=None, ge=1, description="The most steps that are guided. Each also stands for its neighbours."
    )

    def cheap_schedule(self, sampler: str) -> dict[str, Any]:
        """Fewer evaluations, for nearly the same image. Noise in each step, or more strength, needs more."""
        if self.degraded_prompt == "conditional":  # its term weakens the prompt, which matters in every step
            return EXACT | {"merge_degraded": True}
        # A pipeline's own scheduler may be of high order, as PNDM is, and amplify a term that comes and goes.
        steps = 200 if sampler == "pipeline" else 25 if sampler in ANCESTRAL else 15
        strength = max(1, (self.pose_scale + self.interaction_scale) / 2)
        return {
            "merge_degraded": True,
            "skipped_share": 0.1,
            "guided_steps": round(min(steps * strength, 200)),
        }

    def step_weights(self, steps: int) -> list[int]:
        """What each step's term is multiplied by. The middle step of a run of steps stands for all of it."""
        end = math.ceil(self.guided_share * steps)
        length = max(1, end - int((self.skipped_share or 0) * steps))
        runs, weights = min(self.guided_steps or length, length), [0] * steps
        # The last run is among the shortest, since the term changes fastest there.
        for after, first in pairwise(end - length * k // runs for k in range(runs + 1)):
            weights[(first + after - 1) // 2] = after - first
        return weights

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
# `released` is the authors' demo. Their benchmark script differs from it in these two scales.
PRESETS["benchmark"] = PRESETS["released"].model_copy(update={"pose_scale": 2.0, "interaction_scale": 0.5})


class Calibration(BaseModel):
    """Constants that belong to one model. They lie beside it in a JSON file, if they are not the usual."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            return cls.model_validate_json(file.read_bytes()) if file.is_file() else cls()
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"{file} cannot be used: {problem['msg']} {list(problem['loc'])}") from None


class PoseCalibration(Calibration):
    weak_band: Band = WEAK_BAND  # the confidences at which a joint is reported as weak
    whole_figures: bool = False  # if so, its confidences mean nothing where the frame cuts a figure

    @classmethod
    def beside(cls, model: Path) -> Self:
        return cls.read(model.with_suffix(".hoifast.json"))


class ResampleCalibration(Calibration):
    steps: int = Field(default=12, ge=1, le=200)
    guidance_scale: float | None = Field(default=None, ge=0, le=100)  # None: the request's
    context: Literal["region", "person"] = "region"  # what a crop must show for the model to know it

    @classmethod
    def inside(cls, checkpoint: Path) -> Self:
        return cls.read(checkpoint / "hoifast.json")


# The defaults under `fast`.
FAST_SAMPLING: dict[str, Any] = {"sampler": "dpm++2m-karras", "steps": 12}
