"""The HTTP server: OpenAI's image API over a `Pipeline`. It needs the extra `serve`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from hoifast.errors import needs_extra
from hoifast.presets import PartName
from hoifast.request import TaskName
from hoifast.server.limits import Limits

if TYPE_CHECKING:
    from fastapi import FastAPI

    from hoifast.pipeline import Pipeline

__all__ = ["Limits", "create_app"]
MODULES = ("fastapi", "uvicorn", "python_multipart", "prometheus_client")


def create_app(
    pipeline: Pipeline,
    *,
    api_key: str | None = None,
    limits: Limits | None = None,
    tasks: Iterable[TaskName] = (),
    sizes: Iterable[tuple[int, int]] = (),
    parts: Iterable[PartName] = ("body",),
    trust_callers: bool = False,
    log_prompts: bool = False,
) -> FastAPI:
    """Warms `pipeline` up, and returns an ASGI app to run or to mount. The caller closes the pipeline.

    Without `api_key` only this machine is answered, unless `trust_callers` says that something in front
    of the app checks them. `tasks` are by default all of the pipeline's. Each request is logged to
    the logger `hoifast.server`, with its prompt only if `log_prompts`.
    """
    needs_extra("serve", *MODULES)
    from hoifast.server.access import Access
    from hoifast.server.app import build
    from hoifast.server.service import Service

    access, service = Access(api_key, trust_callers=trust_callers), Service(limits or Limits())
    service.open(pipeline, tasks, sizes, parts)
    service.phase = "ready"
    return build(service, access, log_prompts)
