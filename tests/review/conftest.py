from pathlib import Path

import pytest

from tests.support.stand_in import StandIn


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """`refine` loads it in place of a model, and runs beside an empty folder `in`."""
    pipeline = StandIn()
    monkeypatch.setattr("hoifast.cli.refine_run.load_pipeline", pipeline.load)
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    return pipeline
