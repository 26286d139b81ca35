"""SA-HOI for one image: a draft or a photo, then rounds of PIBG (the paper's Algorithm 1)."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..errors import InputError
from ..perception.scene import Scene
from ..request import Request
from ..result import Round
from .frame import Frame
from .inversion import invert
from .model import Model
from .pibg import pibg_guide, sag_guide
from .run import Pass, Run
from .tasks import Look, Task

Score = Callable[[Image.Image, Scene], float]
SafetyCheck = Callable[[Tensor], list[bool]]
Job = Generator[Task, Any, None]


class Refinement:
    """Its jobs fill `rounds`, `notes` and `timings`."""

    def __init__(
        self, model: Model, request: Request, safety: SafetyCheck | None, score: Score | None
    ) -> None:
        self.model, self.request, self.safety, self.score = model, request, safety, score
        self.rounds: list[Round] = []
        self.notes: list[str] = []
        self.timings: dict[str, float] = defaultdict(float)

    def generate(self, width: int, height: int) -> Job:
        request = self.request
        with self._timed("draft"):
            run = self.model.run_from_noise(request, width, height)
            draft = Pass(
                run, sag_guide(run, request.guidance) if request.method == "sag" else None, label="draft"
            )
            yield draft
            image = self.model.decode(draft.latent)
        yield from self._record(image, image)
        yield from self._improve(run if request.inversion == "replay" else None, None)

    def refine(self, photo: Image.Image) -> Job:
        yield from self._record(photo, photo)
        if (scene := self.rounds[0].scene) is not None:
            networks = self.model.engine.networks
            yield from self._improve(None, Frame(photo, scene, networks.native_size, networks.factor))

    def _improve(self, run: Run | None, frame: Frame | None) -> Job:
        """`run` reproduces the last image, if one is known. A `frame` places the work inside a photo."""
        model, request = self.model, self.request
        region = torch.tensor(False)  # every latent cell that has been guided
        for number in range(1, request.rounds + 1):
            last = self.rounds[-1]
            if last.image is None or last.scene is None or last.score is None:
                return
            self.notes += [note if number == 1 else f"Round {number}: {note}" for note in last.scene.notes]
            canvas, maps = last.image, (last.scene.pose_points, last.scene.interaction_points)
            if frame is not None:
                canvas, maps = frame.crop(canvas), (frame.points(maps[0]), frame.points(maps[1]))

            schedule, _ = model.schedule(request.sampler, request.steps)
            guide = pibg_guide(model.engine, schedule, canvas.size, maps, request)
            if guide is None or guide.masks is None:
                self.notes.append(f"Round {number} did not run, because it had nothing to guide.")
                return
            if run is None or request.inversion == "null-text":
                with self._timed("inversion"):
                    run = yield from invert(model, request, model.encode(canvas))
            if frame is not None:
                # Only the region goes back into the photo, so it has to grow in the photo's surroundings.
                # An inverted run is unstable: left free, the rest may turn into another picture.
                region = guide.masks.any(1).any(0) | region
                run = replace(run, free=region[..., None])
            with self._timed("guidance"):
                guided = Pass(run, guide, label=f"round {number}")
                yield guided
                run, image = guided.replayed(), model.decode(guided.latent)

            masks, sampled = guide.masks.cpu().numpy(), image
            if frame is not None:
                image = frame.lay_back(sampled, region.cpu().numpy())
            yield from self._record(image, sampled, masks=masks, box=frame and frame.box)
            score = self.rounds[-1].score
            if score is None or score - last.score < request.min_gain:
                return

    def _record(self, image: Image.Image, sampled: Image.Image, **guided_by: Any) -> Job:
        """Checks `sampled`, which is the image or the crop that went into it, then looks and scores."""
        flagged = False
        if self.safety is not None:
            with self._timed("safety"):
                (flagged,) = self.safety(self._picture(sampled)[None])
        if flagged:
            which = f"round {len(self.rounds)}" if self.rounds else "this image"
            self.notes.append(f"The safety checker flagged {which}, so it is withheld.")
            self.rounds.append(Round(None))
        elif self.request.rounds == 0:
            self.rounds.append(Round(image))
        else:
            with self._timed("perception"):
                scene: Scene = yield Look(self._picture(image), self.request)
                score = scene.score if self.score is None else float(self.score(image, scene))
            if not math.isfinite(score):
                raise InputError(f"the score function returned {score}: it must return a finite number")
            self.rounds.append(Round(image, scene, score, **guided_by))

    def _picture(self, image: Image.Image) -> Tensor:
        return self.model.upload(image).permute(2, 0, 1)

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.timings[stage] += time.perf_counter() - start
