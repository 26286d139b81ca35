"""A server's limits, and what a request costs against them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from hoifast.errors import InputError, Option
from hoifast.request import InpaintRequest, Request

# A step's cost in plain steps, which evaluate the U-Net twice. A guided step evaluates it four times,
# and one of null-text inversion runs it forward and back up to ten times.
GUIDED_STEP = 2
INVERSION_STEP = {"replay": 0, "direct": 2, "null-text": 16}
USUAL_REGIONS, USUAL_RESAMPLE_STEPS = 2, 12  # of a round of resampling


def _limit(default: float, help: str) -> Any:
    return field(default=default, metadata={"description": help})


@dataclass(frozen=True)
class Limits:
    """What one request, and all of them together, may ask of a server."""

    max_upload_mb: float = _limit(50.0, "Megabytes in a request with files.")
    max_photo_pixels: int = _limit(25_000_000, "Pixels in an uploaded photo or mask.")
    max_pixels: int = _limit(1536 * 1024, "Pixels in a generated image.")
    max_steps: int = _limit(100, "Denoising steps.")
    max_work: int = _limit(4000, "A request's images, steps, rounds and size together, in plain steps.")
    max_queue: int = _limit(64, "Images accepted and not yet delivered.")
    max_queue_pixels: int = _limit(400_000_000, "Pixels in the accepted photos and their results.")
    timeout: float = _limit(600.0, "Seconds for a request's images, waiting included.")

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not 0 < value < 1e12:
                raise InputError(Option(name), f" should be a positive number, not {value}")

    def check(self, requests: Sequence[Request | InpaintRequest], native_size: int) -> None:
        """`requests` differ only in their seeds."""
        first = requests[0]
        width, height = (getattr(first, side, None) or native_size for side in ("width", "height"))
        if len(requests) > self.max_queue:
            raise InputError(Option("n"), f" is {len(requests)}, and this server's limit is {self.max_queue}")
        for name in "steps", "resample_steps":
            if (steps := getattr(first, name, None) or 0) > self.max_steps:
                raise InputError(Option(name), f" is {steps}, and this server's limit is {self.max_steps}")
        if width * height > self.max_pixels:
            raise InputError(
                f"{width}x{height} has {width * height:,} pixels, and this server's limit is "
                f"{self.max_pixels:,}: ask for a smaller size",
                field="size",
            )
        # A small image costs a whole step's launches all the same.
        work = len(requests) * plain_steps(first) * max(1, width * height / native_size**2)
        if work > self.max_work:
            raise InputError(
                f"this is about {work:,.0f} plain steps of work, and this server's limit is "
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


def plain_steps(request: Request | InpaintRequest) -> int:
    """About what one image of the model's own size costs, if all of its rounds run."""
    if isinstance(request, InpaintRequest) or request.method == "sag":
        return request.steps * GUIDED_STEP
    guided = request.rounds if not request.resamples else int(request.method == "pibg+resample")
    resampled = (request.rounds - guided) * USUAL_REGIONS * request.candidates
    draft_and_guided = request.steps * (1 + guided * (GUIDED_STEP + INVERSION_STEP[request.inversion]))
    return draft_and_guided + resampled * (request.resample_steps or USUAL_RESAMPLE_STEPS)
