"""The interaction scorer: given a person and an object in a picture, a score from 0 to 1 for each verb."""

import json
import math
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from hoifast.boxes import Box, union
from hoifast.data.categories import CATEGORIES, NO_INTERACTION, gerund, object_key, prompt_for
from hoifast.errors import InputError, Option
from hoifast.files import absolute
from hoifast.perception import DEFAULT_SCORER
from hoifast.perception.encoders import ClipEncoder, ClipOrSiglipEncoder, fetch_encoder
from hoifast.perception.onnx_network import OnnxNetwork
from hoifast_engines.digests import file_digest

# By the digest of the weights, from `python -m tools.photos verbs`. The one entry is the default SigLIP.
_THRESHOLDS = {"2c63cb7d1f2e95ba501893cbb8faeb4ea9a3af295498d35097126228659c2af8": 0.004}
_CLIP_SIDE = 336  # the largest input of a usual CLIP, whose processor then shrinks it
_PADDING = (128, 128, 128)


class Query(NamedTuple):
    image: Image.Image  # RGB
    person: Box
    object: Box
    name: str  # the object's: "sports ball"
    verbs: Sequence[str] = ()  # to score beside those that HICO-DET has for that object


def union_crop(image: Image.Image, person: Box, object: Box, side: int) -> Image.Image:
    """The least box around both, padded to a square so that neither is cut off or stretched."""
    x1, y1, x2, y2 = union(person, object)
    left, top = min(max(int(x1), 0), image.width - 1), min(max(int(y1), 0), image.height - 1)
    right, bottom = min(math.ceil(x2), image.width), min(math.ceil(y2), image.height)
    crop = image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
    return ImageOps.pad(crop, (max(crop.size),) * 2, color=_PADDING).resize((side, side))


class VerbScorer:
    """Threads may share it."""

    files: Sequence[Path]  # its weights and configs
    threshold: float | None = None  # a verb under it is a clear miss. None: it was never calibrated

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __call__(self, queries: Sequence[Query]) -> list[dict[str, float]]:
        """Each query's scores by verb. A verb that this scorer cannot judge is left out."""
        with self._lock:
            return self._score(queries) if queries else []

    def _score(self, queries: Sequence[Query]) -> list[dict[str, float]]:
        raise NotImplementedError

    @staticmethod
    def _candidates(query: Query) -> list[str]:
        key = object_key(query.name)
        usual = [each.verb for each in CATEGORIES if object_key(each.object) == key]
        return list(dict.fromkeys([*query.verbs, *usual, NO_INTERACTION]))


class ClipScorer(VerbScorer):
    """Zero-shot probabilities among the object's verbs. Verbs that are true together share them.

    SigLIP gets the softmax too, which tells an object's verbs apart better than its own sigmoid.
    """

    def __init__(self, clip: ClipEncoder) -> None:
        super().__init__()
        self.clip, self.files = clip, clip.files
        self._texts: dict[str, Tensor] = {}

    def _score(self, queries: Sequence[Query]) -> list[dict[str, float]]:
        prompts = [{verb: prompt_for([verb], q.name) for verb in self._candidates(q)} for q in queries]
        if new := sorted({prompt for each in prompts for prompt in each.values()} - self._texts.keys()):
            self._texts.update(zip(new, self.clip.texts(new).cpu(), strict=True))
        crops = self.clip.images(union_crop(q.image, q.person, q.object, _CLIP_SIDE) for q in queries).cpu()
        scale, scores = self.clip.logit_scale, []
        for crop, by_verb in zip(crops, prompts, strict=True):
            distinct = list(dict.fromkeys(by_verb.values()))  # "ride" and "riding" do not compete
            logits = scale * torch.stack([self._texts[prompt] for prompt in distinct]) @ crop
            shares = dict(zip(distinct, logits.softmax(0).tolist(), strict=True))
            scores.append({verb: shares[prompt] for verb, prompt in by_verb.items()})
        return scores


class OnnxScorer(VerbScorer):
    """A trained classifier, such as mini's: square RGB crops from 0 to 1 in, and a logit for each verb out.

    The file's metadata has `verbs`, a JSON list in the order of the logits, and optionally `threshold`.
    """

    def __init__(self, path: Path, device: torch.device | str, option: str = "scorer") -> None:
        super().__init__()
        self.network, self.files = OnnxNetwork(path, device), [path]
        metadata, (height, width) = self.network.metadata, self.network.size
        self.verbs: list[str] = json.loads(metadata.get("verbs", "[]"))
        if height != width or self.network.output_shapes() != [(1, len(self.verbs))]:
            raise InputError(f"{path} is no verb classifier: correct ", Option(option), field=option)
        self.threshold = float(metadata["threshold"]) if "threshold" in metadata else None

    def _score(self, queries: Sequence[Query]) -> list[dict[str, float]]:
        crops = np.array([union_crop(q.image, q.person, q.object, self.network.size[0]) for q in queries])
        (logits,) = self.network(torch.from_numpy(crops).permute(0, 3, 1, 2) / 255)
        scores = []
        for query, row in zip(queries, logits.sigmoid().tolist(), strict=True):
            known = dict(zip(map(gerund, self.verbs), row, strict=True))
            scores.append({v: known[gerund(v)] for v in self._candidates(query) if gerund(v) in known})
        return scores


def load_scorer(
    given: str | Path = DEFAULT_SCORER, device: torch.device | str = "cpu", option: str = "scorer"
) -> VerbScorer:
    """From an .onnx file, or from the folder or hub name of a CLIP or a SigLIP. Errors blame `option`."""
    if str(given).endswith(".onnx"):
        return OnnxScorer(absolute(given), device, option)
    scorer = ClipScorer(ClipOrSiglipEncoder(fetch_encoder(given, option), device, option))
    scorer.threshold = _THRESHOLDS.get(file_digest(min(scorer.clip.folder.glob("model*.safetensors"))))
    return scorer
