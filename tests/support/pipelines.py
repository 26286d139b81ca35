"""Fixtures for tests that go through `Pipeline`."""

import threading
from contextlib import contextmanager

import pytest
from diffusers import StableDiffusionPipeline

from hoifast import Pipeline
from hoifast.sampling.model import Model
from tests.support.scenes import FixedDetector

PROMPT = "a person riding a horse"


def load(folder, **options):
    """Equality is checked in fp32 with fixed detections."""
    return Pipeline.load(folder, **{"device": "cpu", "detector": FixedDetector()} | options)


@contextmanager
def gated(pipeline):
    """Holds the pipeline's thread between two steps, so that what is submitted meanwhile arrives at once."""
    held, released = threading.Event(), threading.Event()

    def job():
        held.set()
        released.wait(60)
        yield from ()

    pipeline.submit_job(job())
    assert held.wait(60)
    try:
        yield
    finally:
        released.set()


def load_stock(folder):
    pipeline = StableDiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    for network in pipeline.unet, pipeline.vae, pipeline.text_encoder:
        network.requires_grad_(False)
    return pipeline


@pytest.fixture(scope="session")
def stock(tiny_folder):
    """The diffusers pipeline that `tiny_folder` holds."""
    return load_stock(tiny_folder)


@pytest.fixture(scope="session")
def pipe(tiny_folder):
    return load(tiny_folder)


@pytest.fixture
def decoded(monkeypatch):
    """Every latent that is decoded during the test, NCHW. They show errors that 8-bit pixels would hide."""
    latents, decode = [], Model.decode

    def watched(model, latent):
        latents.append(latent.permute(2, 0, 1)[None].clone())
        return decode(model, latent)

    monkeypatch.setattr(Model, "decode", watched)
    return latents
