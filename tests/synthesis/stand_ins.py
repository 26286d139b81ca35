"""A source of blank pictures, and a painter and a detector of coloured boxes. torch is not imported."""

import io
import json
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from PIL import Image

from hoifast.data.categories import find
from hoifast.data.hico import Labelled, Pair, to_ppdm
from hoifast.errors import NotFinite
from hoifast.synthesis.labels import Detection
from hoifast.synthesis.models import Models
from hoifast.synthesis.run import Job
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
    return folder


@dataclass
class Painted:
    image: Image.Image | None

    def to_png(self):
        self.image.save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    def to_json(self):
        return {}


class Painter:
    """It paints the person red and the object blue, a pixel inside their boxes. It cannot paint umbrellas.

    By the seed, one in ten is flagged, one is not finite, one lacks its person and one its object.
    """

    def submit_inpaint(self, photo, request):
        future, fate, image = Future(), request.seed % 10, photo.copy()
        person, thing = (
            [int(x1) + 1, int(y1) + 1, int(x2) - 1, int(y2) - 1] for x1, y1, x2, y2 in request.boxes
        )
        if fate != 2:
            image.paste((255, 0, 0), person)
        if fate != 3 and request.object != "umbrella":
            image.paste((0, request.seed % 251, 255), thing)
        if fate == 1:
            future.set_exception(NotFinite())
        else:
            future.set_result(Painted(None if fate == 0 else image))
        return future

    def close(self):
        pass


class ColourFinder:
    def knows(self, name):
        return name != "kite"

    def __call__(self, queries):
        boxes = (image.getchannel("R" if name == "person" else "B").getbbox() for image, name, _ in queries)
        return [[Detection(0.9, box)] if box else [] for box in boxes]


def prepare(source, models=None, **settings):
    return Job.prepare(source / "pairs.json", source / "images", Settings(**settings), Models(**models or {}))


def run(source, output, count, *, batch_size=4, progress=None, models=None, **settings):
    job = prepare(source, models, **settings)
    make_worker = partial(Worker, Painter(), ColourFinder(), job.settings)
    return job.run(output, count, make_worker, batch_size, progress)


def content(folder):
    """Every file but the page, which has the folder's name in it."""
    paths = (
        path for path in folder.rglob("*") if path.is_file() and path.name not in (".lock", "summary.html")
    )
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def ledger(folder):
    return [json.loads(line) for line in (folder / "candidates.jsonl").read_text().splitlines()]
