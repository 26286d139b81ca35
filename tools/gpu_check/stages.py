"""What is run, in which order, and how far it has come."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hoifast_engines.storage import atomic_write

ROOT = Path(__file__).parents[2]
LIMIT_SECONDS = 460


@dataclass(frozen=True)
class Stage:
    name: str
    command: list[str | Path]
    obstacle: str | None = None  # why it cannot run here

    def log(self, work: Path) -> Path:
        return work / f"{self.name}.log"

    def figures(self, work: Path) -> Path:
        """The JSON that it writes, if it measures anything."""
        return work / f"{self.name}.json"


def stages(
    work: Path, *, rehearsal: bool, photos: Path | None = None, pose_model: Path | None = None
) -> list[Stage]:
    python, models = [sys.executable, "-m"], work / "models"
    pytest = [*python, "pytest", "-q"]

    def measure(name: str, *options: str | Path) -> Stage:
        return Stage(
            name, [*python, "tools.gpu_check.measure", name, models, work / f"{name}.json", *options]
        )

    def benchmark(name: str, tests: str, baselines: str, *options: str) -> Stage:
        """A rehearsal has an eager baseline, because the compiled ones take minutes to compile."""
        cases = "torch,tuned-eager" if rehearsal else f"triton,{baselines}"
        options += f"--benchmark-cases={cases}", *["--benchmark-repeats=1"] * rehearsal
        options += (f"--benchmark-pose-model={pose_model}",) if pose_model else ()
        files = f"--benchmark-models={models}", f"--benchmark-table={work / name}.json"
        return Stage(name, [*pytest, "--benchmark", *files, f"tests/benchmarks/{tests}", *options])

    def sanitize(tool: str, *tests: str) -> Stage:
        # Without its own allocation, an overrun would land inside PyTorch's pool and pass.
        command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", f"--tool={tool}"]
        missing = None if shutil.which("compute-sanitizer") else "compute-sanitizer is not on the PATH"
        return Stage(
            tool,
            [*command, "--error-exitcode=1", *pytest, *tests],
            "it needs a GPU" if rehearsal else missing,
        )

    kernels = ["tests/kernels", "--ignore=tests/kernels/test_compile_ahead.py"]
    small_kernels = [*kernels, "-m", "not gpu", "-k", "not reference and not float32"]  # a sanitizer is slow
    has_tensorrt = any(map(find_spec, ("tensorrt", "tensorrt_rtx")))
    no_tensorrt = "it needs a GPU" if rehearsal else None if has_tensorrt else "TensorRT is not installed"
    return [
        Stage("kernels", [*pytest, *kernels]),
        Stage("tasks", [*python, "tests.simulated_cuda", "-q"] if rehearsal else [*pytest, "tests/cuda"]),
        Stage("engine", [*pytest, "tests/engines/test_triton.py"]),
        measure("tuning"),
        benchmark("generate", "test_jobs.py::test_generate", "tuned-compiled,released-compiled"),
        benchmark("step", "test_networks.py", "tuned-compiled", "-k", "sd15"),
        measure("detection", *(["--photos", photos] if photos else [])),
        measure("profile"),
        sanitize("memcheck", *small_kernels),
        sanitize("racecheck", *small_kernels),
        benchmark("batch", "test_jobs.py::test_batch", "released-compiled"),
        benchmark("refine", "test_jobs.py::test_refine", "tuned-compiled"),
        benchmark("inpaint", "test_inpaint.py", "tuned-compiled"),
        benchmark("sdxl", "test_networks.py::test_step", "tuned-compiled", "-k", "sdxl"),
        benchmark("kernel-speed", "test_kernels.py", "tuned-compiled", *["-k", "degrade"] * rehearsal),
        benchmark("startup", "test_startup.py::test_first_image", "tuned-compiled"),
        Stage("tensorrt", [*pytest, "tests/engines/test_trt_gpu.py"], no_tensorrt),
    ]


class Progress:
    """The outcome of each stage. It starts afresh if the GPU, a library, or the engines' code has changed."""

    def __init__(self, work: Path, setup: dict[str, Any]) -> None:
        self.work, self.path, self.setup = work, work / "progress.json", json.loads(json.dumps(setup))
        work.mkdir(parents=True, exist_ok=True)
        stored = json.loads(self.path.read_text()) if self.path.exists() else {}
        self.runs: dict[str, dict[str, Any]] = stored["runs"] if stored.get("setup") == self.setup else {}

    def outcome(self, stage: Stage) -> str:
        return self.runs.get(stage.name, {}).get("outcome", "not run")

    def figures(self, stage: Stage) -> Any:
        """What it measured, if it passed."""
        path = stage.figures(self.work)
        return json.loads(path.read_text()) if self.outcome(stage) == "passed" and path.exists() else None

    def run(self, stage: Stage, limit: float) -> str:
        began = time.monotonic()
        self.runs.pop(stage.name, None)
        self._save()  # so that an interrupted stage does not keep an earlier pass
        outcome = f"skipped: {stage.obstacle}" if stage.obstacle else self._execute(stage, limit)
        self.runs[stage.name] = {"outcome": outcome, "seconds": round(time.monotonic() - began)}
        self._save()
        return outcome

    def _execute(self, stage: Stage, limit: float) -> str:
        """Compiled kernels and kernel choices are cached, so after a time-out the next try gets further."""
        stage.figures(self.work).unlink(missing_ok=True)
        environment = os.environ | {"HOIFAST_CACHE": str(self.work / "models" / "cache")}
        with stage.log(self.work).open("w") as log:
            process = subprocess.Popen(
                stage.command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        try:
            return "failed" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            with suppress(ProcessLookupError):  # with its children, which would hold on to the GPU
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _save(self) -> None:
        with atomic_write(self.path) as scratch:
            scratch.write_text(json.dumps({"setup": self.setup, "runs": self.runs}, indent=1))
