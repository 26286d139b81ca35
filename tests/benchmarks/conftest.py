import json
from functools import partial

import pytest

from tests.benchmarks import files, report
from tests.benchmarks.contenders import Contenders
from tests.benchmarks.workload import CASES, ON_GPU, Workload, default_cases, default_precision
from tests.support.rtmpose import export_rtmpose, needs_mmpose

WORKLOAD = pytest.StashKey[Workload]()


def pytest_terminal_summary(terminalreporter, config):
    passed = {outcome.nodeid for outcome in terminalreporter.stats.get("passed", [])}
    if timed := [each for each in config._benchmarksession.benchmarks if "seconds" in each.extra_info]:
        workload = config.stash.get(WORKLOAD, None)
        rows = report.rows(timed, passed, workload)
        terminalreporter.section("hoifast benchmarks")
        for line in report.lines(rows, timed, workload):
            terminalreporter.line(line)
        if path := config.getoption("benchmark_table"):
            path.write_text(json.dumps([row._asdict() for row in rows], indent=1))


@pytest.fixture(scope="session")
def workload(pytestconfig, tmp_path_factory):
    option = pytestconfig.getoption
    folder = (option("benchmark_models") or tmp_path_factory.mktemp("models")).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    full = ON_GPU or option("benchmark_full_size")
    cases = tuple(option("benchmark_cases").split(",")) if option("benchmark_cases") else default_cases(full)
    if unknown := set(cases) - set(CASES):
        pytest.exit(f"there is no case {min(unknown)!r}: choose from {', '.join(CASES)}")

    pose_model, exported = option("benchmark_pose_model"), folder / "random-rtmpose-m.onnx"
    (mmpose_is_missing,) = needs_mmpose.args
    if pose_model is None and (exported.exists() or not mmpose_is_missing):
        pose_model = files.once(exported, export_rtmpose)
    size = option("benchmark_size")
    if size is not None and (size < 64 or size % 64):
        pytest.exit(f"--benchmark-size should be a multiple of 64, not {size}")
    name = "random-full-size" if full else "random-small"
    checkpoint = folder / (f"{name}-{size}" if size else name)
    pytestconfig.stash[WORKLOAD] = Workload(
        full,
        files.once(checkpoint, partial(files.write_checkpoint, full=full, size=size)),
        files.once(folder / "random-maskrcnn.safetensors", files.write_detector),
        pose_model and pose_model.resolve(),
        cases,
        option("benchmark_dtype") or default_precision(full),
        option("benchmark_steps") or (50 if ON_GPU else 10),
        option("benchmark_repeats") or (1 if full and not ON_GPU else 4),
        size or (512 if full else 128),
    )
    return pytestconfig.stash[WORKLOAD]


@pytest.fixture(scope="session")
def contenders(workload):
    return Contenders(workload)
