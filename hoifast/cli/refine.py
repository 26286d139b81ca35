"""`hoifast refine`, of one picture or of a folder."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from hoifast.cli import options as shared
from hoifast.cli.run import RUN_OPTIONS, OnFailure, run
from hoifast.errors import InputError, NotFinite
from hoifast.files import absolute
from hoifast.request import MaskArea, MethodName, Request

if TYPE_CHECKING:
    from hoifast.pipeline import Pipeline
    from hoifast.result import Result
    from hoifast.runtime.executor import OnProgress, Progress

OWN_OUTPUT = re.compile(r".*-refined(-\d+)?(\.explain|\.round\d+)?\.png")


@click.command(short_help="Repair the weak limbs, hands and grips in a picture, or in a folder of them.")
@click.argument("path")
@click.argument("prompt", required=False)
@click.option("--mask", metavar="FILE", help="What is broken: where it is white, or transparent.")
@click.option("--box", "boxes", **shared.BOX, multiple=True, help="Or a box around it. Repeatable.")
@shared.request_option(Request, "mask_area", MaskArea)
@click.option("--seed", type=int, default=0, help="Fixes the candidates' noise.  [default: 0]")
@shared.resampling_options
@shared.request_option(Request, "method", MethodName, "resample; pibg with one of its options")
@shared.guidance_options
@shared.prompt_options
@shared.fast_option
@shared.request_option(Request, "inversion", Literal["direct", "null-text"], "direct")
@shared.batch_size_option
@shared.model_options
@shared.output_options
@shared.keep_all_option
def refine(path: str, prompt: str | None, mask: str | None, batch_size: int | None, **options: Any) -> None:
    """Repair the picture at PATH, or each one in that folder.

    PROMPT describes it. Without one, hoifast takes the prompt that is stored in the picture, or makes one
    from what it detects.
    """
    from hoifast.imaging.masks import broken_part
    from hoifast.imaging.reading import read_photo

    settings = shared.take(options, RUN_OPTIONS)
    fields = shared.request_fields(options)
    request = Request(prompt or "", **fields).for_refining()
    photos: Mapping[Path, str | None]
    if not absolute(path).is_dir():
        broken_part(read_photo(path), request, mask)  # or a refusal, before any model loads
        photos = {absolute(path): None}
    elif mask or request.boxes:
        raise InputError("--mask and --box mark one picture: give that file, and not its folder")
    elif not (photos := _left_to_do(absolute(path), request, prompt, settings)):
        return

    def work(pipeline: Pipeline, progress: OnProgress, on_failure: OnFailure | None) -> Iterator[Result]:
        def submit(index: int, photo: Path) -> Future[Result]:
            def report(at: Progress) -> None:
                progress(replace(at, image=index))

            try:
                return pipeline.submit_refine(photo, prompt, mask=mask, progress=report, **fields)
            except InputError as error:
                (refused := Future[Any]()).set_exception(error)
                return refused

        if len(photos) > 100:
            pipeline.enable_tuning()
        futures = (submit(*each) for each in enumerate(photos))  # only a batch is read at a time
        under_way = deque(islice(futures, pipeline.batch_size))
        for photo, digest in photos.items():
            try:
                result = under_way.popleft().result()
                yield replace(result, origin=result.origin.model_copy(update={"job_hash": digest}))
            except (InputError, NotFinite) as error:
                if on_failure is None:
                    raise
                on_failure(error if isinstance(error, InputError) else NotFinite(f"{photo}: ", error.message))
            under_way.extend(islice(futures, 1))

    inputs = [mask] if mask else []
    requests = [request] * len(photos)
    run(
        work,
        requests,
        task="refine",
        photos=list(photos),
        other_inputs=inputs,
        batch_size=batch_size,
        **settings,
    )


def _left_to_do(
    folder: Path, request: Request, prompt: str | None, settings: dict[str, Any]
) -> dict[Path, str]:
    """The pictures with no result yet from this content, these options and these models, by their hashes."""
    from hoifast.imaging.png import read_settings
    from hoifast.imaging.reading import picture_suffixes
    from hoifast.loading.spec import ModelSpec
    from hoifast_engines.digests import digest_of, file_digest

    output = absolute(settings["output"])
    if output.suffix.lower() in picture_suffixes() and not output.is_dir():
        raise InputError(f"{folder} is a folder, so -o should be one too")
    in_place = output.exists() and output.samefile(folder)
    photos = [
        file
        for file in sorted(folder.iterdir())
        if file.suffix.lower() in picture_suffixes() and file.is_file() and not file.name.startswith(".")
        if not (in_place and OWN_OUTPUT.fullmatch(file.name))
    ]
    if not photos:
        raise InputError(f"{folder} holds no pictures: give the folder that they lie in directly")

    models = ModelSpec.of(task="generate", **shared.take(dict(settings), shared.MODEL_OPTIONS)).fingerprint()
    job = prompt, request.model_dump(mode="json"), models, settings["explain"], settings["keep_all"]
    done = set()
    for file in output.glob("*-refined*.png"):
        with suppress(InputError):  # someone else's file
            done.add(read_settings(file).origin.job_hash)
    hashes = {photo: digest_of([photo.name, file_digest(photo), job])[:16] for photo in photos}
    left = {photo: digest for photo, digest in hashes.items() if digest not in done}
    if len(left) < len(photos):
        click.echo(
            f"{len(photos) - len(left)} of {len(photos)} pictures are done already, in {output}.", err=True
        )
    return left
