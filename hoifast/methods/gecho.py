"""GeCHO for one photo: inpaint a crop around the mask, with a ControlNet that says where the object goes."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from hoifast.errors import InputError
from hoifast.imaging.composite import Composite
from hoifast.imaging.crop import Crop, Size
from hoifast.imaging.edit import Edit
from hoifast.methods.job import Job
from hoifast.methods.state import JobState
from hoifast.request import InpaintRequest
from hoifast.rounds import Round, Trace
from hoifast.sampling.control import Control
from hoifast.sampling.model import Model
from hoifast.sampling.state import SamplingState

Mask = NDArray[np.bool_]


class Canvas:
    """An edit at the model's size. It is made on the host, before any batch has to wait for it."""

    def __init__(self, model: Model, edit: Edit, sizes: Sequence[Size]) -> None:
        subject, request = edit.hole.getbbox(), edit.request
        assert subject is not None
        self.edit, self.crop = edit, Crop(Composite(edit.photo), subject, sizes)
        self.picture, self.seam = self.crop.extract(self.crop.photo), self.crop.seam(edit.hole)
        self.hole = _visible(self.crop.extract_mask(edit.hole), model.engine.networks.factor)
        self.place = None if edit.object_mask is None else self.crop.extract_mask(edit.object_mask)
        self.name = (request.object or "").replace("_", " ")
        if request.placement != "token":
            self.chosen = model.text.tokens_within(self.name, 0, len(self.name))
            return
        self.chosen = model.text.tokens_within(request.prompt, *request.object_span())
        if not self.chosen.any():
            raise InputError(
                f"the prompt is cut before it names {self.name!r}: name it sooner, or use --placement prompt"
            )


class Inpainting(JobState):
    request: InpaintRequest

    def paint(self, canvas: Canvas) -> Job[None]:
        model, crop, factor = self.model, canvas.crop, self.model.engine.networks.factor
        self.notes += [canvas.edit.note] if canvas.edit.note else []
        with self.timed("inpainting"):
            hole = torch.from_numpy(canvas.hole).to(model.engine.device)
            mean, deviation = model.posterior(model.pixels(canvas.picture) * ~hole[..., None])
            plan, (noise,) = model.plan_from_noise(self.request, *crop.size, between=1)
            known = torch.cat([hole[::factor, ::factor, None], mean + deviation * noise], -1)
            control = None if canvas.edit.note else self._control(canvas, hole)
            yield (
                state := SamplingState(
                    replace(plan, inpaint_latents=known), control=control, label="inpainting"
                )
            )
            painted = model.decode(state.latent)
        if self.flagged(painted):
            self.rounds.append(Round(None))
            return
        places = None if canvas.place is None else canvas.place[None]
        if control is not None and control.masks:
            places = torch.stack(list(control.masks.values())).cpu().numpy()
        self.trace, rounds = Trace(canvas.picture, canvas.hole, places), self.rounds
        self.finish = lambda: rounds.append(
            Round(crop.paste(painted, canvas.seam, fills_holes=True), box=crop.box)
        )

    def _control(self, canvas: Canvas, hole: torch.Tensor) -> Control:
        model, request, engine = self.model, self.request, self.model.engine
        schedule, _ = model.schedule(request.sampler, request.steps)
        embedding, name = model.prompt(canvas.name)
        strengths = torch.tensor([[0, request.control_scale]] * len(schedule.timesteps))  # guess mode
        if canvas.place is None:
            strengths[0] = 0  # no attention has been seen yet
            hint = engine.networks.blank_hint(*canvas.crop.size)
        else:
            place = torch.from_numpy(canvas.place).to(engine.device, torch.float32)
            hint = engine.mask_embedding(place[None, ..., None])[0][0]
        return Control(
            request.placement,
            hole,
            hint,
            engine.control_conditioning.time(torch.from_numpy(schedule.timesteps).float()),
            engine.control_conditioning.text(embedding)[None],
            strengths.to(engine.device, torch.float32),
            canvas.chosen.to(engine.device),
            name[None],
        )


def _visible(hole: Mask, factor: int) -> Mask:
    """The U-Net's mask takes one pixel of each block. A stroke that it would miss gets whole blocks."""
    touched = hole.reshape(len(hole) // factor, factor, -1, factor).any((1, 3))
    near = cv2.dilate(hole[::factor, ::factor].astype(np.uint8), np.ones((3, 3), np.uint8))
    return hole | (touched & (near == 0)).repeat(factor, 0).repeat(factor, 1)
