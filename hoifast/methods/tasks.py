"""`generate` and `refine` for one image: a draft or a photo, then the method's rounds of repair."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from PIL import Image

from hoifast.imaging.composite import Composite
from hoifast.imaging.crop import Size
from hoifast.methods.iir import improve
from hoifast.methods.job import Job, RunPipeline
from hoifast.methods.pibg import Pibg, sag_blur
from hoifast.methods.repair_state import RepairState
from hoifast.methods.resample import resample, with_candidate_settings
from hoifast.perception.naming import prompt_for
from hoifast.request import Sampling
from hoifast.rounds import Round
from hoifast.sampling.pipeline_model import PipelineModel
from hoifast.sampling.state import SamplingState

Drafts = dict[Hashable, Any]  # what one request has made that another can start from
DRAFT_FIELDS = *Sampling.model_fields.keys() - {"fast"}, "width", "height"


def generate(state: RepairState, size: Size, sizes: Sequence[Size], drafts: Drafts) -> Job[None]:
    """Samples a draft of `size` and improves it. Regions are resampled at one of `sizes`."""
    request = state.request
    sag = request.guidance if request.method == "sag" else None
    key = sag, *(getattr(request, name) for name in DRAFT_FIELDS)
    if key not in drafts:
        with state.timed("draft"):
            drafts[key] = yield from _draft(state, size)
    draft, image = drafts[key]
    analysed = key, request.rounds > 0 and request.guidance, request.resamples
    if analysed in drafts and state.judges.score is None:
        state.record(drafts[analysed])
    elif (yield from _start_from(state, image)) and state.judges.score is None:
        drafts[analysed] = state.best
    if not state.best.flagged:
        pibg = Pibg(state, last=draft if request.inversion == "replay" else None)
        yield from _repair(state, pibg, sizes, only_doubted=True)


def refine(state: RepairState, photo: Composite, sizes: Sequence[Size], *, has_prompt: bool) -> Job[None]:
    """Improves a photo, in crops of `sizes`."""
    if state.request.method == "resample":  # or its stored `steps` would later be read as the candidates'
        state.request = with_candidate_settings(state.request, state.model)
    if (yield from _start_from(state, photo)) and (scene := state.best.scene) is not None:
        if not has_prompt:
            prompt = prompt_for(len(scene.people), [each.label for each in scene.objects])
            state.request = state.request.replace(prompt=prompt)
            state.notes.append(f"The prompt was made from what was detected: {prompt!r}.")
        yield from _repair(state, Pibg(state, sizes=sizes), sizes, only_doubted=False)


def _repair(state: RepairState, pibg: Pibg, sizes: Sequence[Size], *, only_doubted: bool) -> Job[None]:
    """The method's guided rounds, and then resampling for those that are left."""
    rounds, guided = state.request.rounds, state.request.guided_rounds
    yield from improve(state, pibg, guided)
    if rounds > guided:
        yield from resample(state, sizes, rounds - guided, only_doubted=only_doubted)


def _draft(state: RepairState, size: Size) -> Job[tuple[SamplingState | None, Image.Image]]:
    """The finished sampling pass, if hoifast took its steps, and the draft."""
    model, request = state.model, state.request
    if isinstance(model, PipelineModel):
        return None, (yield RunPipeline(partial(model.draft, request, size), "draft"))
    plan = model.plan_from_noise(request, size)
    blur = sag_blur(plan, request.guidance) if request.method == "sag" else None
    yield (draft := SamplingState(plan, blur, label="draft"))
    return draft, model.decode(draft.latent)


def _start_from(state: RepairState, image: Image.Image | Composite) -> Job[bool]:
    """Records `image` as round 0. Returns whether the safety checker let it pass."""
    if state.flagged(Composite.of(image).preview()):
        state.record(Round(None))
        return False
    state.record((yield from state.analyze(image)) if state.request.rounds else Round(image))
    return True
