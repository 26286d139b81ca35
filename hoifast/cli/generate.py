"""`hoifast generate`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from hoifast.cli import options as shared
from hoifast.cli.repeat import changed, compared, with_stored_model
from hoifast.cli.run import RUN_OPTIONS, run
from hoifast.errors import InputError
from hoifast.request import InversionName, MethodName, Request

MAX_IMAGES = 100_000


@click.command(short_help="Make a picture, and repair its limbs.")
@click.argument("prompt", required=False)
@click.option(
    "--prompts", "prompts_file", metavar="FILE", help="A UTF-8 file with one prompt a line; - is stdin."
)
@click.option(
    "--from",
    "picture",
    metavar="PNG",
    help="Repeat a picture of hoifast's or A1111's, with the options that you add.",
)
@click.option("-n", type=click.IntRange(1), default=1, show_default=True, help="Images for each prompt.")
@shared.size_option
@click.option("--seed", type=int, help="Image k uses seed + k.  [default: random]")
@shared.sampler_option
@shared.request_option(Request, "method", MethodName, "pibg+resample; resample with --fast")
@shared.guidance_options
@shared.prompt_options
@shared.resampling_options
@shared.fast_option
@shared.request_option(Request, "inversion", InversionName)
@shared.batch_size_option
@shared.model_options
@shared.output_options
@shared.keep_all_option
def generate(
    prompt: str | None,
    prompts_file: str | None,
    picture: str | None,
    n: int,
    size: tuple[int | None, int | None],
    batch_size: int | None,
    **options: Any,
) -> None:
    """Make a picture of PROMPT, then repaint its limbs, and keep only what is clearly better."""
    stored = None
    if picture is not None:
        from hoifast.imaging.repeat import read_request

        stored = read_request(Path(picture).expanduser())
        if prompt is None and prompts_file is None:
            prompt = stored.prompt
            if not prompt and not stored.repeats.origin.is_own:
                raise InputError(f"no prompt could be read from {picture}: give it as PROMPT")
    if (prompt is None) == (prompts_file is None):
        raise InputError("give either a PROMPT or --prompts FILE")
    prompts = [prompt or ""] if prompts_file is None else read_prompts(prompts_file)
    if len(prompts) * n > MAX_IMAGES:
        raise InputError(f"that is {len(prompts) * n:,} images, and the limit for one run is {MAX_IMAGES:,}")
    settings = shared.take(options, RUN_OPTIONS)
    fields = {"width": size[0], "height": size[1], **shared.request_fields(options)}
    if stored is None:
        requests = Request.batch(prompts, n, **fields)
    else:
        settings = with_stored_model(stored, settings, str(picture))
        first, texts = changed(stored, fields), [text for text in prompts for _ in range(n)]
        requests = [first.replace(prompt=text, seed=first.seed + k) for k, text in enumerate(texts)]
    is_repeat = stored is not None and requests[0] == stored and stored.repeats.origin.is_own

    def work(pipeline: Any, progress: Any, on_error: Any) -> Iterator[Any]:
        for result in pipeline.stream(requests, batch_size=batch_size, progress=progress, on_error=on_error):
            is_first = is_repeat and result.seed == requests[0].seed
            yield compared(result, Path(str(picture)).expanduser()) if is_first else result

    run(work, requests, task="generate", other_inputs=(prompts_file, picture), **settings)


def read_prompts(name: str) -> list[str]:
    try:
        with click.open_file(name, encoding="utf-8-sig") as lines:
            prompts = [line.strip() for line in lines if line.strip()]
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        prompts = ["\0"]
    if any("\0" in prompt for prompt in prompts):
        raise InputError(f"{name} is not UTF-8 text: save it as UTF-8")
    if not prompts:
        raise InputError(f"{name} holds no prompts: write one on each line")
    return prompts
