"""Edits and refinements of small and large photos, from the JPEG file to the PNG, through each interface."""

import numpy as np
import pytest
from PIL import Image

from tests.benchmarks.inpainting import models, steps
from tests.benchmarks.interfaces import client_of, command, pictures_in
from tests.benchmarks.timing import TIMED, measure
from tests.benchmarks.workload import DEFAULT_ENGINE, new_prompts
from tests.server.support import EDITS, REFINEMENTS

pytestmark = [TIMED, pytest.mark.usefixtures("whole_images")]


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


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("way", ["python", "http", "cli"])
def test_edit(benchmark, inpainters, workload, tmp_path, photo, way, n):
    mask, options = photo.with_suffix(".png"), {"object": "horse", "steps": steps(workload)}

    def time(case, run):
        run()
        assert len(measure(benchmark, f"{n} edits of {photo.stem}", case, run, repeats=2)) == n

    def in_python():
        results = inpainters(DEFAULT_ENGINE).inpaint_seeds(
            photo, *new_prompts(), range(n), mask=mask, **options
        )
        return [result.to_png() for result in results]

    def over_http():
        files = {"image": photo.read_bytes(), "mask": mask.read_bytes()}
        return pictures_in(client.upload(EDITS, prompt=new_prompts()[0], n=n, **files, **options))

    def as_command():
        model, adapter = models(workload)
        files = {"model": model, "adapter": adapter, "mask": mask, "o": tmp_path}
        return command("inpaint", photo, *new_prompts(), n=n, **files, **options)

    if way == "http":
        with client_of(inpainters(DEFAULT_ENGINE), "inpaint") as client:
            time(way, over_http)
    elif way == "cli":
        time(way, as_command)
    else:
        time(DEFAULT_ENGINE, in_python)


@pytest.mark.parametrize("way", ["python", "http"])  # a command cannot be given the fixed scene
@pytest.mark.parametrize("case", [DEFAULT_ENGINE])
def test_refinement(benchmark, contenders, workload, photo, case, way):
    pipeline, job = contenders[case], f"refining {photo.stem}"
    options = {"steps": workload.steps, "rounds": 1}

    def in_python():
        result = pipeline.refine(photo, *new_prompts(), **options)
        result.to_png()
        return result

    def over_http():
        return pictures_in(
            client.upload(REFINEMENTS, prompt=new_prompts()[0], image=photo.read_bytes(), **options)
        )

    if way == "python":
        in_python()
        assert len(measure(benchmark, job, case, in_python, repeats=2).rounds) == 2
    else:
        with client_of(pipeline, "refine") as client:
            over_http()
            assert len(measure(benchmark, job, way, over_http, repeats=2)[0]["rounds"]) == 2
