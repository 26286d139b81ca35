"""The table at the end of a run: times, ratios to the peers, and the targets."""

import platform
from importlib.metadata import packages_distributions, version

import cpuinfo
import onnxruntime
import torch

from tests.benchmarks.contenders import ENGINES
from tests.benchmarks.detectors import DETECTIONS
from tests.benchmarks.workload import DEFAULT_ENGINE, HALF, ON_GPU

OURS = [*ENGINES, "fused", "http", "cli"]
JOBS = ["generate", "fast", "3 rounds", "refine", "8 images", "inpaint", "inpaint, given mask", "synthesize"]
JOBS += ["U-Net step", "VAE decode", "start-up"]
GUIDANCE_JOBS = [
    f"{name} {way}"
    for name in ("attention_masks", "degrade", "guided_update")
    for way in ("launched", "graphed")
]

# (job, case, peer): how many times as fast. All the targets are for full-size networks.
GPU_SPEED_UPS = {
    ("generate", "triton", "released"): 12,
    ("generate", "triton", "released-compiled"): 2,
    ("generate", "triton", "tuned-compiled"): 1.5,
    ("generate", "trt", "released-compiled"): 1.5,
    ("fast", "triton", "released-compiled"): 5,
    ("8 clients, an image", "triton", "released-compiled"): 2,
    ("8 clients, an image", "triton", "python"): 0.952,  # the server adds under 5%
    ("inpaint", "triton", "compiled"): 2,
    ("synthesize", "triton", "compiled"): 2,
    ("3 rounds", "triton", "null-text"): 10,
    ("refine", "triton", "null-text"): 20,
    ("8 images", "triton", "released-compiled"): 2,
} | {(job, "fused", "reference"): 10 for job in GUIDANCE_JOBS}
CPU_SPEED_UPS = {(job, "torch", "eager"): 1 for job in ("U-Net step", "VAE decode")}
GPU_SECONDS = {"--help": 0.3, "first image, warm": 15, "first image, cold": 60}
GPU_GIGABYTES, GUIDANCE_SHARE, ATTENTION_MASK_SHARE = 5, 0.01, 0.05


def lines(benchmarks, workload):
    """`workload` is None if no case needed the models."""
    runs = {(each.group, each.extra_info["case"]): each for each in benchmarks}
    jobs = list(dict.fromkeys([*JOBS, *(job for job, _ in runs)]))
    runs = dict(sorted(runs.items(), key=lambda entry: jobs.index(entry[0][0])))
    seconds = {key: run.stats.median / run.extra_info["calls"] for key, run in runs.items()}
    speed_ups = GPU_SPEED_UPS if ON_GPU else CPU_SPEED_UPS if workload and workload.full else {}

    rows = [("job", "case", "median", "spread", "times as fast as", "target")]
    rows += [*_timed_rows(runs, seconds, speed_ups), *_share_rows(seconds), *_memory_rows(runs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    previous = None
    for job, *cells in rows:
        cells = ["" if job == previous else job, *cells]
        yield "  ".join(map(str.ljust, cells, widths)).rstrip()
        previous = job
    yield ""
    for (job, case), run in runs.items():
        if "note" in run.extra_info:
            yield f"{job}, {case}: {run.extra_info['note']}."
    if workload:
        yield from _method(workload)
    yield from _machine()


def _timed_rows(runs, seconds, speed_ups):
    for (job, case), run in runs.items():
        own, stats = seconds[job, case], run.stats
        exact = "generate" if job == "fast" else job  # the peers have no approximations
        peers = [peer for other, peer in runs if other == exact and peer not in OURS and case in OURS]
        verdicts = []
        for peer in peers:
            ratio, target = seconds[exact, peer] / own, speed_ups.get((job, case, peer))
            verdicts.append(
                (f"{ratio:.2f}× {peer}", _verdict(f"{target}×", ratio >= target) if target else "")
            )
        if ON_GPU and (limit := GPU_SECONDS.get(case)):
            verdicts.append(("", _verdict(f"{limit} s", own <= limit)))
        spread = (
            f"{(stats.max - stats.min) / stats.median:.0%} in {stats.rounds}" if stats.rounds > 1 else "once"
        )
        cells = case, _duration(own), spread
        for verdict in verdicts or [("", "")]:
            yield job, *cells, *verdict
            cells = "", "", ""


def _share_rows(seconds):
    """The device's time in a guided step's two kernels against one U-Net call, and the attention mask's."""
    parts = [("degrade graphed", "fused"), ("guided_update graphed", "fused"), ("U-Net step", "triton")]
    if all(part in seconds for part in parts):
        *kernels, step = (seconds[part] for part in parts)
        share = sum(kernels) / step
        verdict = _verdict(f"under {GUIDANCE_SHARE:.0%}", share < GUIDANCE_SHARE)
        yield "guidance kernels", "share of a step", f"{share:.2%}", "", "", verdict
    if all(parts := [seconds.get((job, DEFAULT_ENGINE)) for job in ("inpaint", "inpaint, given mask")]):
        added = parts[0] / parts[1] - 1
        verdict = (
            _verdict(f"under {ATTENTION_MASK_SHARE:.0%}", added < ATTENTION_MASK_SHARE) if ON_GPU else ""
        )
        yield "attention mask", "adds to a given one", f"{added:.1%}", "", "", verdict


def _memory_rows(runs):
    processes = [run.extra_info["peak_bytes"] for run in runs.values() if "peak_bytes" in run.extra_info]
    for image in processes[0] if processes else ():
        peak = max(process[image] for process in processes) / 1e9
        verdict = _verdict(f"under {GPU_GIGABYTES} GB", peak < GPU_GIGABYTES)
        yield "peak memory reserved", image, f"{peak:.2f} GB", "", "", verdict


def _verdict(target, met):
    return f"{target}: {'met' if met else 'MISSED'}"


def _duration(seconds):
    unit, size = next((pair for pair in (("s", 1), ("ms", 1e-3)) if seconds >= pair[1]), ("µs", 1e-6))
    return f"{seconds / size:.4g} {unit}"


def _method(workload):
    networks = "SD 1.5's architecture" if workload.full else "Small networks, to which no target applies,"
    yield f"{networks} with random weights: {workload.size} px, {workload.steps} DDIM steps, {HALF}."
    cut = "" if workload.full else ", cut down to 128 px and 10 proposals"
    yield f"Counted in whole jobs, on both sides: the safety checker; Mask R-CNN ({DETECTIONS} masks{cut})."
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
    modules = "torch", "triton", "diffusers", "transformers", "onnxruntime", "tensorrt", "tensorrt_rtx"
    yield ", ".join(f"{name} {version(homes[name][0])}" for name in modules if name in homes)
