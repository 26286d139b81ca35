"""Prometheus metrics. No label takes its value from a client, so the number of series is bounded."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

if TYPE_CHECKING:
    from hoifast.pipeline import Pipeline

BUCKETS = (0.01, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 7.5, 10, 15, 30, 60, 120, 300, 600)


class Metrics:
    """They have a registry of their own, apart from those of an app that mounts this one."""

    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("hoifast_requests", "Requests answered.", ["route", "status"], registry=own)
        self.seconds = Histogram(
            "hoifast_request_seconds",
            "Time to a whole answer of 200.",
            ["route"],
            registry=own,
            buckets=BUCKETS,
        )
        self.images = Counter("hoifast_images", "Images by their end.", ["task", "outcome"], registry=own)

    def count(self, route: str, status: int, seconds: float) -> None:
        self.requests.labels(route, status).inc()
        if status == 200:
            self.seconds.labels(route).observe(seconds)

    def gauge(self, name: str, help: str, read: Callable[[], float]) -> None:
        Gauge(f"hoifast_{name}", help, registry=self.registry).set_function(read)

    def watch(self, pipeline: Pipeline) -> None:
        self.gauge("images_running", "Images in the batch.", lambda: pipeline.activity().running)
        self.gauge(
            "images_waiting", "Images that wait for a place in it.", lambda: pipeline.activity().waiting
        )
        if (device := pipeline.device).type == "cuda":
            from torch.cuda import memory_reserved

            self.gauge("gpu_memory_bytes", "What PyTorch has reserved.", lambda: memory_reserved(device))
