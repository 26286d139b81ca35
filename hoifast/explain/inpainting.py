"""What an inpainting repainted, and how its object mask moved over the steps."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from hoifast.explain import canvas
from hoifast.explain.canvas import CONTACT, RETURNED, SOUND, Colour
from hoifast.request import InpaintRequest
from hoifast.rounds import Trace

SHOWN_STEPS = 4


def explain_inpainting(
    trace: Trace, after: Image.Image, request: InpaintRequest, notes: Sequence[str]
) -> Image.Image:
    """`after` is the result's part that `trace` covers, at its size."""
    places = trace.places
    panels = [
        canvas.panel(canvas.tile_of(trace.before), "Input", "the crop that was worked on"),
        _shaded(trace.before, trace.hole, SOUND, "Mask", f"{trace.hole.mean():.0%} of it"),
    ]
    if places is not None:
        how = f"{request.placement} attention, all steps" if request.placement else "as given"
        panels.append(_shaded(after, places.mean(axis=0), CONTACT, "Object mask", how))
    panels.append(canvas.panel(canvas.tile_of(after), "Result", request.object or "", RETURNED))
    rows = [canvas.row(panels, notes)]
    if places is not None and request.placement:
        steps = []
        # The mask settles early, so the early steps are shown more closely. The first step has none.
        for k in np.unique((np.linspace(0, 1, SHOWN_STEPS) ** 2 * (len(places) - 1)).round().astype(int)):
            heading = f"Step {k + 2} of {len(places) + 1}"
            steps.append(_shaded(after, places[k], CONTACT, heading, f"{places[k].mean():.1%}"))
        rows.append(canvas.row(steps, ["The mask that the ControlNet got at each step, over the result."]))
    return canvas.page(request.prompt, rows)


def _shaded(image: Image.Image, share: np.ndarray, colour: Colour, heading: str, detail: str) -> Image.Image:
    tile = canvas.backdrop(image)
    canvas.shade(tile, 0.6 * share, colour)
    return canvas.panel(tile, heading, detail)
