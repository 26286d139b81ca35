"""`hoifast refine`, of one picture or of many."""

import os
from collections.abc import Sequence
from typing import Any, Literal

import click

from hoifast.cli import options as shared
from hoifast.cli.repeat import loras_for, with_named_loras
from hoifast.cli.run import Report
from hoifast.errors import InputError
from hoifast.files import absolute
from hoifast.request import MaskArea, MethodName, Request


@click.command(short_help="Repair the limbs in pictures, or in folders of them.")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--prompt", help="What the pictures show.  [default: each one's own, else what is detected]")
@click.option("--mask", metavar="FILE", help="What is broken: where it is white, or transparent.")
@click.option("--box", "boxes", **shared.BOX, multiple=True, help="Or a box around it. Repeatable.")
@click.option("--regions", metavar="MODEL.onnx", help="Or a YOLO export that finds it, with boxes or masks.")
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
def refine(
    paths: Sequence[str], prompt: str | None, mask: str | None, regions: str | None, **options: Any
) -> None:
    """Repair each picture that a PATH names, or that lies in that folder.

    Each limb in view is repainted, and only what is clearly better is kept.

    A last argument that is no file and has no picture's suffix is the prompt.
    """
    from hoifast.cli.console import display
    from hoifast.cli.output import Output
    from hoifast.cli.refine_run import RefineRun, is_path, pictures_in
    from hoifast.imaging.masks import broken_part
    from hoifast.imaging.reading import read_photo
    from hoifast.review.folder import RefinedFolder

    if prompt is None and len(paths) > 1 and not is_path(paths[-1]):
        *paths, prompt = paths
    where, as_json = shared.take(options, ("output", "keep_all", "explain")), options.pop("as_json")
    model, lora_dir = shared.take(options, (*shared.MODEL_OPTIONS, "batch_size")), options.pop("lora_dir")
    fields = shared.request_fields(options)
    request = Request(prompt or "", **fields).for_refining()
    is_single = len(paths) == 1 and not os.path.isdir(absolute(paths[0]))  # noqa: PTH112 (as in `exists`)
    if regions and (mask or request.boxes):
        raise InputError("--regions finds what is broken: leave --mask and --box out")
    if is_single:
        broken_part(read_photo(paths[0]), request, mask)  # or a refusal, before any model loads
    elif mask or request.boxes:
        raise InputError("--mask and --box mark one picture: give that file alone")
    files = Output(images=1 if is_single else 2, inputs=[*paths, mask], **where)
    if files.file and not is_single:
        raise InputError("a run over several pictures writes into a folder, so -o should be one too")
    folder = RefinedFolder(files.folder)
    photos, notes = ([absolute(paths[0])], []) if is_single else pictures_in(paths, folder)
    if lora_dir is not None and is_single:
        model["loras"] = loras_for(photos[0], prompt, request, model["loras"], lora_dir)
    elif lora_dir is not None:
        with_named_loras([request], model["loras"], lora_dir)  # refuses a mistyped tag once, for all
    fields["mask"] = mask
    if regions:
        from hoifast.repairing.yolo import Yolo

        fields["regions"] = Yolo(regions)

    with display(len(photos)) as shown:
        for note in notes:
            shown.say(note)
        report = Report(shown, as_json)
        run = RefineRun(photos, prompt, fields, files, folder, report)
        if is_single:
            run.refine(model, dict.fromkeys(photos))
        else:
            run.refine_all(model, request, lora_dir)
    report.finish(len(photos))
