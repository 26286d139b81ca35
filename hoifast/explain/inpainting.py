"""What an inpainting repainted, and how its object mask moved over the steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hoifast.explain.canvas import (
    CONTACT,
    RETURNED,
    SOUND,
    Colour,
    annotated,
    backdrop,
    page,
    panel,
    shade,
    tile_of,
)

if TYPE_CHECKING:
    from hoifast.request import InpaintRequest
    from hoifast.rounds import Trace

SHOWN_STEPS = 4


def explain_inpainting(
    trace: Trace, after: Image.Image, request: InpaintRequest, notes: Sequence[str]
) -> Image.Image:
    """`after` is the result's part that `trace` covers."""
    after, places = after.resize(trace.before.size, Image.Resampling.LANCZOS), trace.places
    panels = [
        panel(tile_of(trace.before), "Input", "the crop that was worked on"),
        _shaded(trace.before, trace.hole, SOUND, "Mask", f"{trace.hole.mean():.0%} of it"),
    ]
    if places is not None:
        how = f"{request.placement} attention, all steps" if request.placement else "as given"
        panels.append(_shaded(after, places.mean(axis=0), CONTACT, "Object mask", how))
    panels.append(panel(tile_of(after), "Result", request.object or "", RETURNED))
    rows = [annotated(panels, notes)]
    if places is not None and request.placement:
        # The mask settles early, so the early steps are shown more closely. The first step has none.
        shown = np.unique((np.linspace(0, 1, SHOWN_STEPS) ** 2 * (len(places) - 1)).round().astype(int))
        steps = [
            _shaded(
                after, places[k], CONTACT, f"Step {k + 2} of {len(places) + 1}", f"{places[k].mean():.1%}"
            )
            for k in shown
        ]
        rows.append(
            annotated(steps, ["The mask that the ControlNet was given at each step, over the result."])
        )
    return page(request.prompt, rows)


def _shaded(
    image: Image.Image, share: NDArray[np.generic], colour: Colour, heading: str, detail: str
) -> Image.Image:
    tile = backdrop(image)
    shade(tile, 0.6 * share.astype(float), colour, (0, 0, *tile.size))
    return panel(tile, heading, detail)
