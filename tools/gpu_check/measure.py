"""The stages that are not tests. Each writes the rows of one table, as JSON."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import click
import torch
from torch.autograd import DeviceType

Rows = list[dict[str, object]]
ON_GPU = torch.cuda.is_available()  # a real one


def _load(models: Path, **options):
    from hoifast import Pipeline
    from tests.benchmarks import files

    checkpoint = models / ("random-full-size" if ON_GPU else "random-small")
    return Pipeline.load(files.once(checkpoint, partial(files.write_checkpoint, full=ON_GPU)), **options)


def tuning(models: Path) -> Rows:
    """Tunes for one image, and times a guided step before and after. Each operation's winners are counted."""
    if not ON_GPU:
        from tests.simulated_cuda import driver

        driver.install()
    from hoifast_engines.backends.pytorch import TritonBackend
    from hoifast_engines.engine import Engine
    from hoifast_engines.probes import step_seconds
    from hoifast_kernels import convolution

    def untuned_step(**operations) -> float:
        backend = TritonBackend(engine.device)
        backend.tuner.choices, backend.ops = {}, replace(backend.ops, **operations)
        with ThreadPoolExecutor(1) as thread:  # cuDNN keeps its plans by thread
            return thread.submit(step_seconds, Engine(engine.networks, backend)).result()

    with _load(models, engine="triton", batch_size=1) as pipeline:
        engine, began = pipeline.models.primary.engine, time.monotonic()
        pipeline.build_engines(pose=False)
        figures = {"Tuning, in this run": f"{time.monotonic() - began:.0f} s"}
        steps = {
            "tuned": step_seconds(engine),
            "untuned": untuned_step(),
            "untuned, with cuDNN's own search": untuned_step(
                convolution=partial(convolution.fused, benchmark=True)
            ),
        }
    figures |= {f"A guided step, {name}": f"{1e3 * seconds:.2f} ms" for name, seconds in steps.items()}
    choices = engine.backend.tuner.choices
    print(json.dumps(choices, indent=1))
    wins = Counter((key.partition("(")[0], choice["winner"]) for key, choice in choices.items())
    figures |= {f"Shapes of {name} won by {winner}": count for (name, winner), count in sorted(wins.items())}
    causes = [cause for choice in choices.values() for cause in choice["rejected"].values()]
    figures["Candidates that were rejected"] = len(causes)
    return [{"Tuning": name, "Result": value} for name, value in figures.items()]


def profile(models: Path, trace: Path) -> Rows:
    """Where the time of a guided image goes, by kernel. The whole trace is kept for Perfetto."""
    from tests.support.scenes import FixedDetector

    with _load(models, detector=FixedDetector()) as pipeline:
        generate = partial(
            pipeline.generate,
            "a person riding a horse",
            seed=0,
            method="pibg",
            rounds=1,
            steps=10 if ON_GPU else 2,
        )
        generate()
        every_thread = torch.profiler._ExperimentalConfig(profile_all_threads=True)
        with torch.profiler.profile(experimental_config=every_thread) as profiler:
            generate()
    profiler.export_chrome_trace(str(trace))
    events = [
        (each.self_device_time_total if ON_GPU else each.self_cpu_time_total, each.key, each.count)
        for each in profiler.key_averages()
        if each.device_type == (DeviceType.CUDA if ON_GPU else DeviceType.CPU)
    ]
    total = sum(microseconds for microseconds, *_ in events)
    return [
        {"Kernel": f"`{name[:70]}`", "Launches": count, "Share": f"{microseconds / total:.1%}"}
        for microseconds, name, count in sorted(events, reverse=True)[:12]
    ]


@click.command()
@click.argument("stage", type=click.Choice(["tuning", "profile", "detection"]))
@click.argument("models", type=Path)
@click.argument("output", type=Path)
@click.option("--photos", type=Path)
def main(stage: str, models: Path, output: Path, photos: Path | None) -> None:
    models.mkdir(parents=True, exist_ok=True)
    if stage == "detection":
        from tools.gpu_check.detections import compare_detectors

        rows = compare_detectors(photos)
    else:
        rows = tuning(models) if stage == "tuning" else profile(models, output.with_suffix(".trace.json"))
    output.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
