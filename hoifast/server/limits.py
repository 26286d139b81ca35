"""A server's limits, and what a request costs against them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from hoifast.errors import InputError, Option
from hoifast.presets import ResampleCalibration
from hoifast.repairing.records import MAX_REPAINTS
from hoifast.request import InpaintRequest, Request

if TYPE_CHECKING:
    from hoifast.sampling.base import ImageModel


# Costs in plain steps, which evaluate the U-Net twice. A guided step evaluates it up to four times,
# and one of null-text inversion runs it forward and back up to ten times.
GUIDED_STEP, DECODING = 2, 2
INVERSION_STEP = {"replay": 0, "direct": 2, "null-text": 17}


def _limit(default: float, help: str) -> Any:
    return field(default=default, metadata={"description": help})


@dataclass(frozen=True)
class Limits:
    """What one request, and all of them together, may ask of a server."""

    max_upload_mb: float = _limit(50.0, "Megabytes in a request with files.")
    max_photo_pixels: int = _limit(25_000_000, "Pixels in an uploaded photo or mask.")
    max_pixels: int = _limit(1536 * 1024, "Pixels in a generated image.")
    max_steps: int = _limit(100, "Denoising steps.")
    max_work: int = _limit(12_000, "The most that a request could cost, in plain steps.")
    max_queue: int = _limit(64, "Images accepted and not yet delivered.")
    max_queue_pixels: int = _limit(400_000_000, "Pixels in the accepted photos and their results.")
    timeout: float = _limit(600.0, "Seconds for a request's images, waiting included.")

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not 0 < value < 1e12:
                raise InputError(Option(name), f" should be a positive number, not {value}")

    def check(self, request: Request | InpaintRequest, n: int, model: ImageModel, *, is_marked: bool) -> None:
        """For `n` images of a resolved request. `is_marked` if it has a mask or boxes."""
        width, height = (getattr(request, side, None) or model.native_size for side in ("width", "height"))
        for name, value, limit in (
            ("n", n, self.max_queue),
            ("steps", request.steps, self.max_steps),
            ("resample_steps", getattr(request, "resample_steps", None) or 0, self.max_steps),
        ):
            if value > limit:
                raise InputError(Option(name), f" is {value}, and this server's limit is {limit}")
        if width * height > self.max_pixels:
            raise InputError(
                f"{width}x{height} has {width * height:,} pixels, and this server's limit is "
                f"{self.max_pixels:,}: ask for a smaller size",
                field="size",
            )
        if (work := n * most_work(request, model, is_marked=is_marked)) > self.max_work:
            raise InputError(
                f"this could take {work:,.0f} plain steps of work, and this server's limit is "
                f"{self.max_work:,}: ask for fewer images, steps, rounds or candidates, or a smaller size"
            )

    def pixels_held(self, requests: Sequence[Request | InpaintRequest], photo_pixels: int) -> int:
        """The photo is kept until it is answered, and so is a copy for each of its images or rounds."""
        first = requests[0].resolved()
        held = photo_pixels * (1 + (first.rounds if isinstance(first, Request) else len(requests)))
        if held > self.max_queue_pixels:
            raise InputError(
                f"the image and its results have {held:,} pixels, and this server's limit is "
                f"{self.max_queue_pixels:,}: lower n or rounds, or scale the image down"
            )
        return held


def most_work(request: Request | InpaintRequest, model: ImageModel, *, is_marked: bool) -> float:
    """What one image costs in plain steps, if every round runs and repaints all the crops that it may."""
    guided_pass = request.steps * GUIDED_STEP + DECODING
    if isinstance(request, InpaintRequest):
        return guided_pass
    # A photo has no size in its request and no draft. A small draft costs a whole step's launches.
    area = (request.width or 0) * (request.height or 0) / model.native_size**2
    draft = guided_pass if request.method == "sag" else request.steps + DECODING if area else 0
    rounds = request.guided_rounds * (guided_pass + request.steps * INVERSION_STEP[request.inversion])
    crops = (request.rounds - request.guided_rounds) * (1 if is_marked else MAX_REPAINTS)
    # A picture's recipe may replace the model's own steps, with no more than the usual ones.
    steps = request.resample_steps or max(model.calibration.steps, ResampleCalibration().steps)
    return max(1, area) * (draft + rounds) + crops * request.candidates * (steps + DECODING)
