"""One HTTP request's images, from its place in the queue to the last of them."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from hoifast.errors import HoifastError, InputError, Option
from hoifast.request import InpaintRequest
from hoifast.result import Result
from hoifast.server.answers import Picture, Step, picture
from hoifast.server.bodies import Body, PhotoBody
from hoifast.server.errors import Refusal, refusal_for
from hoifast.server.monitoring import Record
from hoifast.server.service import Service
from hoifast.server.uploads import GENTLE_STRENGTH, Uploads

if TYPE_CHECKING:
    from hoifast.runtime.executor import Progress

QUIET_SECONDS = 10.0


class Exchange:
    """However its `with` block ends, its jobs are cancelled and its places in the queue are free."""

    def __init__(self, service: Service, record: Record) -> None:
        self.record = record
        self._service, self._places, self._pixels, self._over = service, 0, 0, False
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Queue[Step | Picture | Refusal] = asyncio.Queue()
        self._uploads: Uploads | None = None
        self._futures: list[Future[Any]] = []
        self._tasks: list[asyncio.Task[None]] = []

    def __enter__(self) -> Self:
        """The first place is taken before the body is read, so the queue bounds uploads too."""
        self._service.check_ready()
        self._hold(1)
        return self

    def __exit__(self, *_: object) -> None:
        self._over = True
        self._cancel_jobs()
        for task in self._tasks:
            task.cancel()
        self._service.release(self._places, self._pixels)

    async def start(self, body: Body) -> None:
        """Whatever is wrong with `body` is raised here, while a status can still say so."""
        service, requests = self._service, self._service.requests_of(body)
        self.record.seed, self.record.images = requests[0].seed, len(requests)
        self.record.prompt = requests[0].prompt
        self._hold(len(requests))
        self._deadline = time.monotonic() + min(body.timeout or math.inf, service.limits.timeout)
        progress = partial(self._report, body) if body.progress else None
        if isinstance(body, PhotoBody):
            self._uploads = uploads = await service.off_loop(
                body.read, requests[0], service.limits.max_photo_pixels
            )
            self._hold(len(requests), service.limits.pixels_held(requests, math.prod(uploads.photo.size)))
            if body.task == "inpaint" and uploads.region is None:
                self._uploads, requests[0] = await self._choose_region(uploads, requests[0])
        jobs = partial(body.submit, service.pipeline, requests, self._uploads, progress=progress)
        if self._uploads is None:  # with no photo to work on, it need not wait for a thread
            self._submit(jobs)
        else:
            await service.off_loop(self._submit, jobs)
        for index, future in enumerate(self._futures):
            self._spawn(self._finish(body, index, future))

    def watch(self, receive: Receive) -> None:
        """Ends `events` when the client leaves."""

        async def wait() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            raise ClientDisconnect

        self._spawn(wait())

    async def events(self) -> AsyncIterator[Step | Picture | None]:
        """Steps and images as they come, flagged images last, and None after a time of quiet."""
        remaining, flagged = len(self._futures), []
        while remaining:
            try:
                async with asyncio.timeout(QUIET_SECONDS):
                    event: Step | Picture | Refusal | None = await self._news.get()
            except TimeoutError:
                event = None
            if isinstance(event, Refusal):
                raise event
            remaining -= isinstance(event, Picture)
            if isinstance(event, Picture) and event.flagged:
                flagged.append(event)
            else:
                yield event
        if len(flagged) == len(self._futures):
            raise Refusal("moderation_blocked", "the safety checker flagged the result, so it is withheld")
        for withheld in flagged:
            yield withheld

    def _hold(self, places: int, pixels: int = 0) -> None:
        self._service.take(places - self._places, pixels - self._pixels)
        self._places, self._pixels = places, pixels

    def _submit(self, jobs: Callable[..., list[Future[Any]]]) -> None:
        self._futures = jobs(timeout=max(0, self._deadline - time.monotonic()))
        if self._over:  # the block ended while this thread was at work
            self._cancel_jobs()

    async def _choose_region(
        self, uploads: Uploads, request: InpaintRequest
    ) -> tuple[Uploads, InpaintRequest]:
        """For an edit with no mask. A person is repainted only to be given an object, or to be left out."""
        if request.object is None and not request.invert_mask:
            return uploads.whole(request, GENTLE_STRENGTH)
        if not self._service.finds_subjects:
            raise InputError("this server cannot detect people: give ", Option("mask"), field="mask")
        analyze = partial(self._service.pipeline.submit_analyze, uploads.photo, request.prompt)
        await self._service.off_loop(self._submit, lambda timeout: [analyze(timeout=timeout)])
        analysis = await asyncio.wrap_future(self._futures[0])
        return await self._service.off_loop(uploads.around_subject, analysis.scene, request)

    def _cancel_jobs(self) -> None:
        for future in self._futures:
            future.cancel()

    def _report(self, body: Body, at: Progress) -> None:
        step = Step(
            type=f"{body.event}.progress", index=at.image, stage=at.stage, step=at.step, steps=at.steps
        )
        self._loop.call_soon_threadsafe(self._news.put_nowait, step)

    async def _finish(self, body: Body, index: int, future: Future[Result]) -> None:
        outcome = "failed"
        try:
            result = await asyncio.wrap_future(future)
            self._news.put_nowait(
                await self._service.off_loop(
                    picture, result, index, body, self._uploads, self._service.load_notes
                )
            )
            outcome = "flagged" if result.flagged else "done"
        except asyncio.CancelledError:
            outcome = "cancelled"
            raise
        except HoifastError:
            if self._service.state in ("stopping", "failed"):  # the request is not at fault
                self._service.check_ready()
            raise
        finally:
            self._service.metrics.images.labels(body.task, outcome).inc()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        def pass_on(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self._news.put_nowait(refusal_for(error))

        self._tasks.append(asyncio.create_task(work))
        self._tasks[-1].add_done_callback(pass_on)
