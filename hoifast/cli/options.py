"""The options that several commands share."""

import json
import re
from collections.abc import Callable
from typing import Any, get_args

import click
from pydantic import BaseModel

from hoifast.errors import Option
from hoifast.loading.spec import OPTIONS
from hoifast.presets import FAST_SAMPLING, Guidance, PresetName
from hoifast.request import DtypeName, EngineName, PromptSyntax, Request, SamplerName, Sampling

Decorator = Callable[[Any], Any]
MODEL_OPTIONS = tuple(name for name in OPTIONS if name not in ("task", "batch_size"))


_FLAGS = {
    "loras": "--lora",
    "lora_sets": "--lora-set",
    "embeddings": "--embedding",
    "boxes": "--box",
    "width": "--size",
    "height": "--size",
    "prompt": "the prompt",
}


def flag(option: Option) -> str:
    """The command line's spelling of an option that a message names."""
    name, _, inner = option.name.partition(".")
    if name == "guidance":
        return "--parts" if inner.startswith("parts") else f"--set {inner}".strip()
    spelling = _FLAGS.get(name, "--" + name.replace("_", "-"))
    if isinstance(option.value, bool):
        return spelling if option.value else f"--no-{spelling[2:]}"
    return spelling if option.value is None else f"{spelling} {option.value}"


def together(*options: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def choice(name: str, names: Any, help: str) -> Decorator:
    """The first of `names` is the default."""
    return click.option(
        name, type=click.Choice(get_args(names)), default=get_args(names)[0], show_default=True, help=help
    )


def field(model: type[BaseModel], name: str, kind: Any, help: str) -> Decorator:
    """The option for one of `model`'s fields, with that field's default. `kind` is a type or a `Literal`."""
    spelling, default = flag(Option(name)), model.model_fields[name].default
    if kind is bool:
        switch = f"{spelling}/--no-{spelling[2:]}" if default else spelling
        return click.option(switch, is_flag=True, default=default, show_default=default, help=help)
    kind = click.Choice(get_args(kind)) if get_args(kind) else kind
    return click.option(spelling, type=kind, default=default, show_default=True, help=help)


def request_option(
    model: type[Sampling], name: str, kind: Any, default: object = None, **more: Any
) -> Decorator:
    """The option for a request's field, with its description. If it is not given, the field stays unset."""
    field = model.model_fields[name]
    shown = model.DEFAULTS.get(name, field.default) if default is None else default
    help = f"{field.description}" + ("" if kind is bool or shown in (None, "") else f"  [default: {shown}]")
    if kind is bool:
        return click.option(flag(Option(name)), is_flag=True, default=None, help=help)
    kind = click.Choice(get_args(kind)) if get_args(kind) else kind
    return click.option(flag(Option(name)), type=kind, help=help, **more)


def parse_size(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> tuple[int | None, int | None]:
    if text is None:
        return None, None
    if not (match := re.fullmatch(r"(\d{1,9})(?:[xX×](\d{1,9}))?", text.strip())):
        raise click.BadParameter(f"{text!r} is no size: write WIDTHxHEIGHT, such as 512x768")
    return int(match[1]), int(match[2] or match[1])


def _parse_box(text: str) -> tuple[float, ...]:
    try:
        x1, y1, x2, y2 = map(float, text.strip("()[] ").replace(",", " ").split())
    except ValueError:
        raise ValueError(f"{text!r} is no box: write X1,Y1,X2,Y2 in pixels, such as 40,10,300,480") from None
    return x1, y1, x2, y2


BOX: dict[str, Any] = {"metavar": "X1,Y1,X2,Y2", "type": _parse_box}


def _parse_constants(
    _context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, Any]:
    constants = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"{pair!r} has no value: write NAME=VALUE, such as pose_scale=2")
        name, value = name.strip().replace("-", "_"), _parse_value(text)
        field = Guidance.model_fields.get(name)
        if field and isinstance(value, str) and isinstance(field.default, tuple):  # as in 0.05,0.7
            value = [_parse_value(part) for part in re.findall(r"[^\s,()\[\]]+", value)]
        constants[name] = value
    return constants


def _parse_value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _parse_loras(_context: click.Context, _option: click.Parameter, texts: tuple[str, ...]) -> list[Any]:
    from hoifast.loading.source import Lora

    return [Lora.parse(text) for text in texts]


def request_fields(options: dict[str, Any]) -> dict[str, Any]:
    """`--parts` is one of the guidance constants."""
    if (parts := options.pop("parts")) is not None:
        options["guidance"]["parts"] = [part.strip() for part in parts.split(",")]
    return options


def take(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Moves `names` out of `options`, leaving out those that were not given."""
    return {name: value for name in names if (value := options.pop(name, None)) is not None}


def _model_option(default: str) -> Decorator:
    return click.option("--model", metavar="ID|DIR|FILE|mini", help=f"The checkpoint.  [default: {default}]")


_loading_options = together(
    click.option("--revision", metavar="COMMIT", help="Pin a hub model to a commit, a tag or a branch."),
    click.option("--model-config", metavar="ID|DIR", help="The configs and tokenizer for a single file."),
    click.option(
        "--lora",
        "loras",
        metavar="PATH[:SCALE]",
        multiple=True,
        callback=_parse_loras,
        help="Merge a LoRA. Repeatable.",
    ),
    click.option("--vae", metavar="ID|DIR|FILE", help="A VAE in place of the checkpoint's own."),
    click.option("--clip-skip", type=click.IntRange(1), help="As in A1111: 2 is CLIP's last layer but one."),
    click.option(
        "--embedding", "embeddings", metavar="FILE", multiple=True, help="A textual inversion. Repeatable."
    ),
    choice("--engine", EngineName, "What runs the networks."),
    click.option("--device", default="auto", show_default=True, help="cpu, cuda, cuda:N or mps."),
    choice("--dtype", DtypeName, "auto is fp16 on a GPU; on a CPU fp32, or its bf16 for a large model."),
    click.option(
        "--safety-checker/--no-safety-checker", default=True, help="Withhold flagged images.  [default: on]"
    ),
)

model_options = together(
    _model_option("Stable Diffusion 1.5"),
    _loading_options,
    click.option("--detector", metavar="FILE", help="Mask R-CNN weights, or an ONNX segmenter."),
    click.option("--pose-model", metavar="FILE", help="A SimCC ONNX export, in place of RTMPose-m."),
    click.option("--hand-model", metavar="FILE", help="The same for --parts hands."),
    click.option("--animal-model", metavar="FILE", help="The same for --parts animal."),
)

adapter_options = together(
    click.option(
        "--adapter",
        metavar="DIR|none",
        help="The ControlNet and LoRA that `hoifast train` made.  [default: none; for mini, its own]",
    ),
    click.option(
        "--adapter-lora", type=float, metavar="SCALE", help="0 leaves the adapter's LoRA out.  [default: 1]"
    ),
)

inpaint_model_options = together(
    _model_option("Stable Diffusion 2 inpainting"), adapter_options, _loading_options
)

size_option = click.option(
    "--size", metavar="WxH", callback=parse_size, help="Multiples of 8.  [default: the model's]"
)

batch_size_option = click.option(
    "--batch-size", type=click.IntRange(1), help="Images sampled together.  [default: 8 at 512x512]"
)

control_scale_option = click.option(
    "--control-scale", type=float, help="The ControlNet's strength.  [default: 0.9]"
)

fast_option = request_option(Request, "fast", bool)

ray_option = together(
    click.option(
        "--ray",
        metavar="[ADDRESS]",
        is_flag=False,
        flag_value="local",
        help="Spread the work over a Ray cluster's GPUs. With no address, a local Ray is started.",
    ),
    click.option("--workers", type=click.IntRange(1), help="Ray workers.  [default: one a GPU]"),
)


def sampling_options(steps: int) -> Decorator:
    return together(
        request_option(Request, "negative_prompt", str),
        request_option(Request, "steps", int, f"{steps}; {FAST_SAMPLING['steps']} with --fast"),
        request_option(Request, "guidance_scale", float),
    )


def sampler_choice(default: str) -> Decorator:
    return request_option(
        Request, "sampler", SamplerName, f"{default}; {FAST_SAMPLING['sampler']} with --fast"
    )


rescale_option = request_option(Request, "guidance_rescale", float, "0; 0.7 for a zero-SNR model")
guidance_options = together(
    sampling_options(50),
    rescale_option,
    request_option(Request, "rounds", int, "3; 1 for --preset released"),
    request_option(Request, "min_gain", float),
    request_option(Request, "preset", PresetName),
    click.option(
        "--parts",
        metavar="body,hands,animal",
        help="What is repaired. Hands are off by default, since each costs its own crop.  [default: body]",
    ),
    click.option(
        "--set",
        "guidance",
        metavar="NAME=VALUE",
        multiple=True,
        callback=_parse_constants,
        help="Replace one of the preset's constants. Repeatable.",
    ),
)

resampling_options = together(
    request_option(Request, "strength", float),
    request_option(Request, "candidates", int),
    request_option(Request, "resample_steps", int),
    request_option(Request, "resample_guidance_scale", float),
    request_option(Request, "min_confidence", float),
    request_option(Request, "faces", bool),
)

prompt_options = together(
    request_option(Request, "prompt_syntax", PromptSyntax),
    click.option(
        "--lora-dir",
        metavar="DIR",
        envvar="HOIFAST_LORA_DIR",
        help="Where a prompt's <lora:NAME:SCALE> is found.",
    ),
)

sampler_option = sampler_choice("ddim")

keep_all_option = click.option("--keep-all", is_flag=True, help="Also write every round, as NAME.roundK.png.")

output_options = together(
    click.option(
        "-o", "--output", metavar="FILE|DIR", default=".", help="A .png file or a folder.  [default: .]"
    ),
    click.option(
        "--explain", is_flag=True, help="Also write what was found and guided, as NAME.explain.png."
    ),
    click.option("--json", "as_json", is_flag=True, help="Print one line of JSON an image, not its path."),
)
