"""Edits and refinements of small and large photos, from the JPEG file to the PNG, through each interface."""

import numpy as np
import pytest
from PIL import Image

from tests.benchmarks.inpainting import models, steps
from tests.benchmarks.interfaces import client_of, command, pictures_in
from tests.benchmarks.timing import TIMED, race
from tests.benchmarks.workload import new_prompts
from tests.server.support import EDITS, REFINEMENTS

pytestmark = TIMED


@pytest.fixture(scope="module", params=[(640, 427), (4032, 3024)], ids=lambda size: "{}x{}".format(*size))
def photo(request, tmp_path_factory):
    """Its stem is its size. Beside it is a mask. Grain makes it about as hard to compress as a camera's."""
    (width, height), rng = request.param, np.random.default_rng(0)
    smooth = Image.fromarray(rng.integers(16, 240, (48, 64, 3), np.uint8)).resize(request.param)
    path = tmp_path_factory.mktemp("photo") / f"{width}x{height}.jpg"
    Image.fromarray(smooth + rng.integers(8, size=(height, width, 1), dtype=np.uint8)).save(path, quality=92)
    mask = Image.new("L", request.param)
    mask.paste(255, (width // 3, height // 4, 2 * width // 3, 3 * height // 4))
    mask.save(path.with_suffix(".png"))
    return path


def race_ways(benchmark, workload, job, ways):
    runs = {way: run for way, run in ways.items() if way in workload.cases}
    for run in runs.values():
        run()
    return race(benchmark, job, runs, repeats=min(2, workload.repeats)).values()


@pytest.mark.parametrize("n", [1, 3])
def test_edit(benchmark, contenders, workload, tmp_path, photo, n):
    mask, options = photo.with_suffix(".png"), {"object": "horse", "steps": steps(workload)}
    pipeline = contenders.pipeline("inpainting")

    def in_python():
        results = pipeline.inpaint_seeds(photo, *new_prompts(), range(n), mask=mask, **options)
        return [result.to_png() for result in results]

    def over_http():
        files = {"image": photo.read_bytes(), "mask": mask.read_bytes()}
        return pictures_in(client.upload(EDITS, prompt=new_prompts()[0], n=n, **files, **options))

    def as_command():
        model, adapter = models(workload)
        loading = {"model": model, "adapter": adapter, "engine": workload.engine, "dtype": workload.precision}
        return command("inpaint", photo, *new_prompts(), n=n, mask=mask, o=tmp_path, **loading, **options)

    ways = {workload.engine: in_python, "http": over_http, "cli": as_command}
    with client_of(pipeline, "inpaint") as client:
        assert {*map(len, race_ways(benchmark, workload, f"{n} edits of {photo.stem}", ways))} == {n}


def test_refinement(benchmark, contenders, workload, photo):
    """A command is left out, because it cannot be given the fixed scene."""
    pipeline, options = contenders.pipeline(), {"steps": workload.steps, "rounds": 1, "method": "pibg"}

    def in_python():
        result = pipeline.refine(photo, *new_prompts(), **options)
        result.to_png()
        return result.rounds

    def over_http():
        response = client.upload(REFINEMENTS, prompt=new_prompts()[0], image=photo.read_bytes(), **options)
        return pictures_in(response)[0]["rounds"]

    ways = {workload.engine: in_python, "http": over_http}
    with client_of(pipeline, "refine") as client:
        assert {*map(len, race_ways(benchmark, workload, f"refining {photo.stem}", ways))} == {2}
