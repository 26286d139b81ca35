"""`hoifast inpaint`."""

from pathlib import Path
from typing import Any, get_args

import click

from hoifast.cli import options as shared
from hoifast.cli.generate import MAX_IMAGES
from hoifast.cli.run import RUN_OPTIONS, run
from hoifast.errors import InputError
from hoifast.request import InpaintRequest, MaskArea, PlacementName


@click.command(short_help="Put an object into a photo, so that a person interacts with it.")
@click.argument("image")
@click.argument("prompt")
@click.option("--object", metavar="NAME", help='What to put there, such as "cup". Needed with an adapter.')
@click.option("--mask", metavar="FILE", help="What to repaint: where it is white, or transparent.")
@click.option("--box", "boxes", **shared.BOX, multiple=True, help="Or a box to repaint. Repeatable.")
@click.option("--invert-mask", is_flag=True, help="Repaint the rest instead.")
@shared.request_option(InpaintRequest, "mask_area", MaskArea)
@click.option("--object-mask", metavar="FILE", help="Where the object goes.")
@click.option("--object-box", **shared.BOX, help="Or its box.")
@click.option(
    "--placement",
    type=click.Choice(get_args(PlacementName)),
    help="Or attention places it: to its words in PROMPT, or to its name alone.  [default: token]",
)
@shared.control_scale_option
@shared.request_option(InpaintRequest, "strength", float)
@click.option("-n", type=click.IntRange(1, MAX_IMAGES), default=1, show_default=True, help="Images to make.")
@click.option("--seed", type=int, help="Image k uses seed + k.  [default: random]")
@shared.sampler_choice("ddpm")
@shared.sampling_options(45)
@shared.rescale_option
@shared.prompt_options
@shared.fast_option
@shared.inpaint_model_options
@shared.output_options
def inpaint(
    image: str, prompt: str, mask: str | None, object_mask: str | None, n: int, **options: Any
) -> None:
    """Repaint a part of IMAGE as PROMPT describes it, with the object where the person meets it."""
    from hoifast.imaging.edit import Edit
    from hoifast.loading.spec import ModelSpec

    settings = shared.take(options, RUN_OPTIONS)
    requests = InpaintRequest.batch([prompt], n, **options)
    request, seeds = requests[0], [each.seed for each in requests]
    adapter = ModelSpec.of(task="inpaint", **shared.take(dict(settings), shared.MODEL_OPTIONS)).open_adapter()
    if adapter is not None and request.object is None:
        raise InputError("give --object NAME, which is the ControlNet's prompt, or --adapter none")
    photo = Edit.of(image, request, mask, object_mask, has_adapter=bool(adapter)).photo  # or a refusal
    run(
        lambda pipeline, progress, on_error: pipeline.inpaint_seeds(
            photo, request, seeds, progress=progress, on_error=on_error, mask=mask, object_mask=object_mask
        ),
        requests,
        task="inpaint",
        photo=Path(image),
        other_inputs=(mask, object_mask),
        **settings,
    )
