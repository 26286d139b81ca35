"""A source of blank pictures, and stand-ins that paint, detect and score coloured boxes."""

import io
import json
from concurrent.futures import Future
from dataclasses import dataclass
from unittest import mock

from PIL import Image

from hoifast.data.categories import find
from hoifast.data.hico import Labelled, Pair, to_ppdm
from hoifast.errors import NotFinite
from hoifast.loading.source import DEFAULT_MODELS
from hoifast.perception import DEFAULT_CLIP, DEFAULT_SCORER
from hoifast.run_folder import LOCK
from hoifast.synthesis.draws import Draw, SourcePair
from hoifast.synthesis.labels import Detection, Target
from hoifast.synthesis.models import DEFAULT_DETECTOR, WorkerSpec
from hoifast.synthesis.run import Synthesis
from hoifast.synthesis.settings import Settings
from hoifast.synthesis.worker import Worker

SIZE, PERSON, OBJECT = (48, 32), (2, 2, 12, 30), (14, 10, 26, 28)
BYSTANDER = Pair((30, 2, 38, 30), (40, 20, 46, 26), find("hold", "cup"))
PAIRS = {"ride bicycle": 8, "ride horse": 4, "kick sports_ball": 2, "hold umbrella": 1}


def write_source(folder, pairs=PAIRS):
    """Each image has one pair of its category, and the first also a bystander with a cup."""
    (folder / "images").mkdir(parents=True)
    entries = []
    for category, number in pairs.items():
        for index in range(number):
            own = Pair(PERSON, OBJECT, find(*category.split()))
            name = f"{category.split()[1]}-{index}.png"
            entries.append(to_ppdm(Labelled(name, (own,) if entries else (own, BYSTANDER), SIZE)))
            Image.new("RGB", SIZE).save(folder / "images" / name)
    (folder / "pairs.json").write_text(json.dumps(entries))
    publish(folder / "hub", "a" * 40)
    return folder


def publish(cache, commit):
    """A hub cache in which the default models, with no weights, are at `commit`."""
    filters = DEFAULT_DETECTOR, DEFAULT_CLIP, DEFAULT_SCORER, "facebook/detr-resnet-50"
    for name in DEFAULT_MODELS["inpaint"], *filters:
        repository = cache / f"models--{name.replace('/', '--')}"
        files = {f"snapshots/{commit}/{file}.json": "{}" for file in ("config", "model_index")}
        for file, text in (files | {"refs/main": commit}).items():
            (repository / file).parent.mkdir(parents=True, exist_ok=True)
            (repository / file).write_text(text)


def target_of(pair, pairs):
    source = SourcePair(Labelled("photo.png", tuple(pairs)), pair)
    return Target.of(Draw(pair.category, *source, source, is_varied=False, attempt=0, seed=0))


@dataclass
class Painted:
    image: Image.Image | None

    def to_png(self):
        self.image.save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    def to_json(self):
        return {}


VERSION_1 = {  # the settings that continue a data set of that version
    "with_no_interaction": True,
    "max_per_source": 0,
    "borrow_below": 0,
    "vary_layout": False,
    "verb_score": 0,
    "inpainting": {"prompt_syntax": "plain"},
}


class Painter:
    """It paints the person red and the object blue, a pixel inside their boxes. It cannot paint umbrellas.

    By the seed, one in ten is flagged, one is not finite, one lacks its person and one its object.
    """

    def submit_inpaint(self, photo, request):
        future, fate, image = Future(), request.seed % 10, photo.copy()
        person, thing = (
            [int(x1) + 1, int(y1) + 1, int(x2) - 1, int(y2) - 1]
            for x1, y1, x2, y2 in (2 * request.boxes[-1:] if len(request.boxes) == 3 else request.boxes[-2:])
        )
        if fate != 3 and request.object != "umbrella":
            image.paste((0, request.seed % 251, 255), thing)
        if fate != 2:
            red = image.getchannel("R")
            red.paste(255, person)
            image = Image.merge("RGB", (red, *image.split()[1:]))
        if fate == 1:
            future.set_exception(NotFinite())
        else:
            future.set_result(Painted(None if fate == 0 else image))
        return future

    def close(self):
        pass


class ColourDetector:
    def knows(self, name):
        return name != "kite"

    def __call__(self, queries):
        boxes = (image.getchannel("R" if name == "person" else "B").getbbox() for image, name, _ in queries)
        return [[Detection(0.9, box)] if box else [] for box in boxes]


class GreenScorer:
    """The verb's score is the object's share of green. Like CLIP, it has no threshold."""

    threshold = None

    def __call__(self, queries):
        return [dict.fromkeys(q.verbs, q.image.getchannel("G").getextrema()[1] / 255) for q in queries]


def prepare(source, output=None, models=None, max_bad=0.3, **settings):
    spec = WorkerSpec.of(**models or {})
    return Synthesis(source / "pairs.json", source / "images", output, Settings(**settings), spec, max_bad)


def run(source, output, count, *, batch_size=4, progress=None, loaded=lambda spec: None, **options):
    def make_worker(spec, settings):
        loaded(spec)
        return Worker(Painter(), ColourDetector(), GreenScorer(), settings)

    with mock.patch.multiple(
        "huggingface_hub.constants", HF_HUB_CACHE=str(source / "hub"), HF_HUB_OFFLINE=True
    ):
        return prepare(source, output, **options).run(count, make_worker, batch_size, progress)


def content(folder):
    """Every file but the page, which has the folder's name in it."""
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name not in (LOCK, "summary.html"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def ledger(folder):
    lines = (folder / "candidates.jsonl").read_text("utf-8-sig").splitlines()
    return [json.loads(line) for line in lines if line]
