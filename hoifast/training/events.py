"""A run's TensorBoard log."""

import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import summary


class EventLog:
    """Unlike `SummaryWriter`, it writes on the caller's thread, where a full disk can be explained."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._writer = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}.hoifast").open("xb"))
        self._write(file_version="brain.Event:2")
        # TensorBoard then hides what a killed run logged after its last checkpoint.
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def add_scalars(self, step: int, **values: float) -> None:
        for name, value in values.items():
            self._write(step=step, summary=summary.scalar(name, value))

    def add_image(self, name: str, image: Tensor, step: int) -> None:
        self._write(step=step, summary=summary.image(name, image, dataformats="CHW"))

    def close(self) -> None:
        self._writer.close()

    def _write(self, **fields: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()
