"""GeCHO for one photo: inpaint a crop around the mask, with a ControlNet that says where the object goes."""

from collections.abc import Sequence
from functools import partial

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hoifast.errors import InputError, Option
from hoifast.imaging.composite import Composite
from hoifast.imaging.crop import Crop, Size, with_tone_of
from hoifast.imaging.edit import Edit
from hoifast.methods.job import Job, RunPipeline
from hoifast.methods.job_state import JobState
from hoifast.request import InpaintRequest
from hoifast.rounds import Round, Trace
from hoifast.sampling.control import Control
from hoifast.sampling.model import Model
from hoifast.sampling.pipeline_model import PipelineModel
from hoifast.sampling.schedule import Schedule
from hoifast.sampling.state import SamplingState

Mask = NDArray[np.bool_]


class Canvas:
    """An edit at the model's size. It is made on the host, before any batch has to wait for it."""

    def __init__(self, model: Model | PipelineModel, edit: Edit, sizes: Sequence[Size]) -> None:
        subject = edit.hole.getbbox()
        assert subject is not None
        self.edit, self.crop = edit, Crop(Composite(edit.photo), subject, sizes)
        self.picture, self.seam = self.crop.extract(self.crop.photo), self.crop.seam(edit.hole)
        self.hole = _visible(self.crop.extract_mask(edit.hole), model.factor)
        self.place = None if edit.object_mask is None else self.crop.extract_mask(edit.object_mask)
        self.name = (edit.request.object or "").replace("_", " ")
        self.chosen = None if edit.note or isinstance(model, PipelineModel) else self._object_tokens(model)

    def _object_tokens(self, model: Model) -> Tensor:
        """1 at the object's tokens, in the prompt whose attention places it."""
        if self.edit.request.placement != "token":
            return model.text.tokens_within(self.name, 0, len(self.name))
        other_way = Option("placement", "prompt")
        if any(name.endswith("embeds") for name in model.tensors):
            raise InputError(
                "Token-Attention cannot find the object in embeddings: use ", other_way, field="placement"
            )
        if not (chosen := model.text.object_tokens(self.edit.request)).any():
            cause = f"the prompt is cut before it names {self.name!r}: name it sooner, or use "
            raise InputError(cause, other_way, field="prompt")
        return chosen


class Inpainting(JobState):
    request: InpaintRequest

    def paint(self, canvas: Canvas) -> Job[None]:
        model, request, crop, control = self.model, self.request, canvas.crop, None
        self.notes += [canvas.edit.note] if canvas.edit.note and model.inpaints else []
        with self.timed("inpainting"):
            if isinstance(model, PipelineModel):
                inputs = canvas.picture, canvas.hole, request.strength, model.generator(request)
                painted = yield RunPipeline(partial(model.repaint, request, *inputs), "inpainting")
            else:
                hole = torch.from_numpy(canvas.hole).to(model.device)
                plan = model.plan_inpainting(request, canvas.picture, hole)
                control = self._control(model, canvas, hole, plan.schedule)
                yield (state := SamplingState(plan, control=control, label="inpainting"))
                painted = model.decode(state.latent)
        if self.flagged(painted):
            self.rounds.append(Round(None))
            return
        places = None if canvas.place is None else canvas.place[None]
        if control is not None and control.masks:
            places = torch.stack(list(control.masks.values())).cpu().numpy()
        self.trace, rounds = Trace(canvas.picture, canvas.hole, places), self.rounds
        toned = partial(with_tone_of, canvas.picture, painted, canvas.hole)
        self.finish = lambda: rounds.append(
            Round(crop.paste(toned(), canvas.seam, fills_holes=True), box=crop.box)
        )

    def _control(self, model: Model, canvas: Canvas, hole: Tensor, schedule: Schedule) -> Control | None:
        if canvas.chosen is None:
            return None
        request, engine, name = self.request, model.engine, model.text.embed(canvas.name, "plain").hidden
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
            engine.control_conditioning.text(name)[None],
            strengths.to(engine.device, torch.float32),
            canvas.chosen.to(engine.device),
            engine.conditioning.text(name)[None],
        )


def _visible(hole: Mask, factor: int) -> Mask:
    """The U-Net's mask takes one pixel of each block. A stroke that it would miss gets whole blocks."""
    touched = hole.reshape(len(hole) // factor, factor, -1, factor).any((1, 3))
    near = cv2.dilate(hole[::factor, ::factor].astype(np.uint8), np.ones((3, 3), np.uint8))
    return hole | (touched & (near == 0)).repeat(factor, 0).repeat(factor, 1)
