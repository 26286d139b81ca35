"""The table at the end of a run: times, ratios to the baselines, and the targets."""

import platform
from importlib.metadata import packages_distributions, version
from importlib.util import find_spec
from statistics import median
from typing import NamedTuple

import cpuinfo
import onnxruntime
import torch

from tests.benchmarks.detectors import DETECTIONS
from tests.benchmarks.workload import (
    APPROXIMATE,
    ENGINES,
    INTERFACES,
    ON_GPU,
    RELEASED,
    TUNED,
    default_precision,
)

OURS = *ENGINES, *INTERFACES, "fused"
BASELINES = (
    *TUNED,
    *RELEASED,
    "null-text",
    "set_adapters",
    "compiled reference",
    "reference",
    "python",
)  # strongest first
GUIDANCE_JOBS = [
    f"{name} {way}"
    for name in ("attention_masks", "degrade", "guided_update")
    for way in ("launched", "graphed")
]

# (job, case, baseline): how many times as fast. All the targets are for full-size networks.
SPEED_UPS = {
    ("generate", "triton", "tuned-compiled"): 1.5,
    ("generate", "triton", "released-compiled"): 1.7,
    **{
        ("generate", APPROXIMATE.format("triton"), each): 2
        for each in ("released-compiled", "tuned-compiled")
    },
    ("generate", "trt", "released-compiled"): 1.5,
    ("8 clients, an image", "triton", "python"): 0.952,  # the server adds under 5%
    ("8 clients, 4 LoRA sets", "http", "set_adapters"): 2,
    ("3 rounds", "triton", "null-text"): 10,
    **{
        (job, "triton", "tuned-compiled"): 1.5 for job in ("U-Net step", "U-Net step, SDXL", "fast", "refine")
    },
    **{(job, "triton", "tuned-compiled"): 2 for job in ("inpaint", "synthesize")},
    **{(job, "triton", "released-compiled"): 2 for job in ("8 images", "8 clients, an image")},
    **{(job, "fused", "compiled reference"): 3 for job in GUIDANCE_JOBS},
    **{(job, "openvino", "tuned-openvino"): 1.15 for job in ("U-Net step", "U-Net step, SDXL")},
    **{(job, "openvino", "tuned-openvino"): 1 for job in ("8 images", "inpaint", "synthesize")},
}
BY_STEPS = {  # with fewer steps, the VAE and the detectors weigh more
    10: {("generate", "openvino", "released-openvino"): 1.25},
    50: {
        ("generate", "openvino", "released-openvino"): 1.6,
        ("generate", APPROXIMATE.format("openvino"), "released-openvino"): 2.2,
        ("generate", APPROXIMATE.format("openvino"), "tuned-openvino"): 1.6,
        **{("refine", f"{engine}, resampling", engine): 3 for engine in ENGINES},
        **{("refine", f"{engine}, resampling", "null-text"): 30 for engine in ENGINES},
    },
}
SECONDS = {"--help": 0.3, "first image, warm": 15, "first image, cold": 60} if ON_GPU else {}
GIGABYTES = {"first image": 5 if ON_GPU else 6, "second image": 5, "command": 6, "SDXL image": 12}
FIRST_STEP = 10  # seconds, with a filled cache
GUIDANCE_SHARE, ATTENTION_MASK_SHARE = 0.01, 0.05


class Row(NamedTuple):
    job: str
    case: str
    seconds: float | None = None  # the median
    spread: str = ""
    figure: str = ""  # in place of a time
    baseline: str | None = None
    speed_up: float | None = None  # the median over the turns
    other_algorithm: bool = False
    difference: float | None = None  # from the result of the job's last case
    target: str = ""
    met: bool | None = None
    passed: bool = True  # if not, its test failed and the figure proves nothing


def rows(benchmarks, passed, workload):
    """`passed` has the ids of the tests that did. `workload` is None if none needed the models."""
    full = bool(workload and workload.has_targets)
    targets = SPEED_UPS | BY_STEPS.get(workload.steps, {}) if full else {}
    table = [
        row._replace(passed=run.fullname in passed)
        for run in benchmarks
        for row in (
            *_timed_rows(run.group, run.extra_info, targets, full),
            *_wait_rows(run.extra_info, full),
            *_memory_rows(run.extra_info, full),
        )
    ]
    return [*table, *_share_rows({(row.job, row.case): row.seconds for row in table})]


def _timed_rows(job, info, targets, full):
    samples, algorithms = info["seconds"], info.get("algorithms", {})
    for case, own in samples.items():
        if not own:  # it failed
            continue
        seconds, engine = median(own) / info["calls"], case.partition(",")[0]
        spread = f"{(max(own) - min(own)) / median(own):.0%} in {len(own)}" if len(own) > 1 else "once"
        row = Row(job, case, seconds, spread, difference=info.get("differences", {}).get(case))
        rivals = [
            each for each in (engine, *BASELINES) if engine in OURS and each != case and samples.get(each)
        ]
        for rival in rivals:
            ratio = median(theirs / ours for theirs, ours in zip(samples[rival], own, strict=False))
            differs = algorithms.get(case) != algorithms.get(rival)
            compared = row._replace(baseline=rival, speed_up=ratio, other_algorithm=differs)
            target = targets.get((job, case, rival))
            yield compared._replace(target=f"{target}×", met=ratio >= target) if target else compared
        if not rivals:
            limit = full and SECONDS.get(case)
            yield row._replace(target=f"{limit} s", met=seconds <= limit) if limit else row


def _wait_rows(info, full):
    for case, seconds in info.get("waits", {}).items():
        row = Row("start-up", case, seconds, "once")
        yield row._replace(target=f"{FIRST_STEP} s", met=seconds <= FIRST_STEP) if full else row


def _memory_rows(info, full):
    for case, peak in info.get("peak_bytes", {}).items():
        row, limit = Row("peak memory", case, figure=f"{peak / 1e9:.2f} GB"), GIGABYTES[case]
        yield row._replace(target=f"under {limit} GB", met=peak < limit * 1e9) if full else row


def _share_rows(seconds):
    """The device's time in a guided step's two kernels against one U-Net call, and the attention mask's."""

    def row(job, case, share, limit):
        return Row(job, case, figure=f"{share:.2%}", target=f"under {limit:.0%}", met=share < limit)

    parts = [("degrade graphed", "fused"), ("guided_update graphed", "fused"), ("U-Net step", "triton")]
    if all(part in seconds for part in parts):
        *kernels, step = (seconds[part] for part in parts)
        yield row("guidance kernels", "share of a step", sum(kernels) / step, GUIDANCE_SHARE)
    if given := seconds.get(("inpaint", "triton, given mask")):
        added = seconds["inpaint", "triton"] / given - 1
        yield row("attention mask", "adds to a given one", added, ATTENTION_MASK_SHARE)


def lines(rows, benchmarks, workload):
    table, previous = [("job", "case", "median", "spread", "difference", "times as fast as", "target")], None
    for row in rows:
        cells = [
            row.job if row.passed else f"{row.job} (FAILED)",
            row.case,
            row.figure or duration(row.seconds),
            row.spread,
            "" if row.difference is None else f"{row.difference:.1e}",
            f"{row.speed_up:.2f}× {row.baseline}{' (another algorithm)' * row.other_algorithm}"
            if row.baseline
            else "",
            row.target and f"{row.target}: {'met' if row.met else 'MISSED'}",
        ]
        repeated = 5 if row[:3] == previous else int(previous is not None and row.job == previous[0])
        table.append((*[""] * repeated, *cells[repeated:]))
        previous = row[:3]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    yield from ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)
    yield ""
    if any(row.difference is not None for row in rows):
        yield "The difference is from the result of a job's last baseline. Unrelated pictures give 1.4."
    yield from (f"{run.group}: {run.extra_info['note']}." for run in benchmarks if "note" in run.extra_info)
    if workload:
        yield from _method(workload)
    yield from _machine()


def duration(seconds):
    unit, size = next((pair for pair in (("s", 1), ("ms", 1e-3)) if seconds >= pair[1]), ("µs", 1e-6))
    return f"{seconds / size:.4g} {unit}"


def _method(workload):
    networks = "SD 1.5's architecture" if workload.full else "Small networks"
    yield f"{networks} with random weights: {workload.size} px, {workload.steps} steps, {workload.precision}."
    if not workload.has_targets:
        yield "No target applies: they are for SD 1.5's architecture at 512 px."
    cut = "" if workload.full else ", cut down to 128 px and 10 proposals"
    yield f"Counted in whole jobs, on both sides: the safety checker; Mask R-CNN ({DETECTIONS} masks{cut})."
    if ON_GPU:
        yield "hoifast runs Mask R-CNN in fp16 on 300 proposals, and the baselines in fp32 on 1,000."
    elif "openvino" in workload.cases and find_spec("openvino"):
        yield "The openvino engine also runs Mask R-CNN's convolutions. The baselines run it in PyTorch."
        from hoifast_engines.backends.openvino.library import CORE

        theirs = CORE.get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
        yield f"By default hoifast takes {default_precision(workload.full)} here, and OpenVINO {theirs}."
    if workload.pose_model is None:
        yield "NOT counted: the pose model. Install mmpose, or give --benchmark-pose-model=FILE."
    else:
        where = (
            "GPU" if ON_GPU and "CUDAExecutionProvider" in onnxruntime.get_available_providers() else "CPU"
        )
        yield f"Counted too: the pose model ({workload.pose_model.name}, by ONNX Runtime on the {where})."


def _machine():
    gpu = f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}; " if ON_GPU else ""
    cpu = cpuinfo.get_cpu_info().get("brand_raw", platform.machine())
    yield f"{gpu}{cpu}, {torch.get_num_threads()} threads; Python {platform.python_version()}"
    homes = packages_distributions()
    modules = (
        "torch",
        "triton",
        "diffusers",
        "transformers",
        "onnxruntime",
        "openvino",
        "tensorrt",
        "tensorrt_rtx",
    )
    yield ", ".join(f"{name} {version(homes[name][0])}" for name in modules if name in homes)
