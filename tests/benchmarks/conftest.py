from functools import partial

import pytest

from tests.benchmarks import files, report
from tests.benchmarks.contenders import MODELS, Contenders
from tests.benchmarks.inpainting import inpainters  # noqa: F401
from tests.benchmarks.workload import ON_GPU, Workload
from tests.support.rtmpose import export_rtmpose, needs_mmpose

WORKLOAD = pytest.StashKey[Workload]()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def place(item):
        case = item.callspec.params.get("case") if hasattr(item, "callspec") else None
        return "inpainters" in item.fixturenames, list(MODELS).index(case) if case in MODELS else -1

    if config.getoption("benchmark"):
        items.sort(key=place)


def pytest_terminal_summary(terminalreporter, config):
    passed = {outcome.nodeid for outcome in terminalreporter.stats.get("passed", [])}
    if timed := [each for each in config._benchmarksession.benchmarks if each.fullname in passed]:
        terminalreporter.section("hoifast benchmarks")
        for line in report.lines(timed, config.stash.get(WORKLOAD, None)):
            terminalreporter.line(line)


@pytest.fixture(scope="session")
def workload(pytestconfig, tmp_path_factory):
    option = pytestconfig.getoption
    folder = (option("benchmark_models") or tmp_path_factory.mktemp("models")).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    full = ON_GPU or option("benchmark_full_size")

    pose_model, exported = option("benchmark_pose_model"), folder / "random-rtmpose-m.onnx"
    (mmpose_is_missing,) = needs_mmpose.args
    if pose_model is None and (exported.exists() or not mmpose_is_missing):
        pose_model = files.once(exported, export_rtmpose)
    checkpoint = folder / ("random-full-size" if full else "random-small")
    pytestconfig.stash[WORKLOAD] = Workload(
        full,
        files.once(checkpoint, partial(files.write_checkpoint, full=full)),
        files.once(folder / "random-maskrcnn.safetensors", files.write_detector),
        pose_model and pose_model.resolve(),
    )
    return pytestconfig.stash[WORKLOAD]


@pytest.fixture(scope="session")
def contenders(workload):
    return Contenders(workload)


@pytest.fixture
def whole_images(workload):
    if workload.full and not ON_GPU:
        pytest.skip("at full size a CPU times only the U-Net step and the VAE")
