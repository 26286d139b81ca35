"""The one training loop. Each step is seeded by its number, so a resumed run equals an unbroken one."""

import os
import sys
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tools.mini.train.muon import Muon

Pool = dict[str, Tensor]  # rows of examples

_SAVE_EVERY_SECONDS = 60
_WARMUP_STEPS = 100
_COOLDOWN = 0.5  # the share of the steps over which the rate falls to zero


class Paused(Exception):
    """The time allowed has run out, and the work so far is saved."""


@dataclass(frozen=True)
class Run:
    folder: Path
    device: torch.device
    budget: float = 1.0  # multiplies every stage's steps and scenes
    deadline: float = float("inf")  # on time.monotonic()
    compile: bool = False  # the U-Nets, with torch.compile

    def scaled(self, count: int) -> int:
        return max(2, round(count * self.budget))

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16)

    def place(self, module: nn.Module) -> Any:
        return nn.Module.to(module, self.device, memory_format=torch.channels_last)

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.pt"

    def save(self, name: str, content: Any) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        partial = self.path(name).with_suffix(f".{os.getpid()}.partial")
        torch.save(content, partial)
        partial.replace(self.path(name))

    def load(self, name: str) -> Any:
        if not self.path(name).exists():
            raise FileNotFoundError(f"{self.path(name)} is missing: train the stage {name!r} first")
        return torch.load(self.path(name), map_location="cpu")

    def cached(self, name: str, make: Callable[[], Pool], device: str | None = None) -> Pool:
        if not self.path(name).exists():
            torch.manual_seed(zlib.crc32(name.encode()))
            self.save(name, make())
        return {key: value.to(device or self.device) for key, value in self.load(name).items()}

    def trained(self, name: str, model: nn.Module) -> Any:
        """`model`, with the averaged weights that the stage `name` has reached."""
        model.load_state_dict(self.load(name)["average"])
        return self.place(model).eval()


def seeded(build: Callable[[], nn.Module]) -> Any:
    torch.manual_seed(0)
    return build()


def _optimisers(model: nn.Module, rate: float) -> list[torch.optim.Optimizer]:
    """Muon for the hidden matrices; Adam for gains, biases, embeddings and the narrow outer layers."""
    hidden, rest = [], []
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            is_hidden = weight.ndim > 1 and min(weight.shape[:2]) > 9 and "embeddings" not in name
            (hidden if is_hidden else rest).append(weight)
    return [Muon(hidden, rate, decay=0.05), torch.optim.Adam(rest, rate, betas=(0.9, 0.99))]


def fit(
    run: Run, name: str, model: nn.Module, losses: Callable[[int], dict[str, Tensor]], steps: int, rate: float
) -> None:
    """Minimises the sum of `losses(step)`, which may draw from torch's global generators."""
    optimisers = _optimisers(model.train(), rate)
    weights = model.state_dict()
    average = {key: value.clone() for key, value in weights.items()}
    step, cpu_seconds = 0, 0.0
    if run.path(name).exists():
        saved = run.load(name)
        step, cpu_seconds = saved["step"], saved["cpu_seconds"]
        model.load_state_dict(saved["weights"])
        average = {key: value.to(run.device) for key, value in saved["average"].items()}
        for optimiser, state in zip(optimisers, saved["optimisers"], strict=True):
            optimiser.load_state_dict(state)

    saved_at, started, recent = time.monotonic(), time.process_time(), []
    while step < steps:
        torch.manual_seed(zlib.crc32(f"{name} {step}".encode()))
        with run.autocast():
            terms = losses(step)
        model.zero_grad()
        sum(terms.values()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        for optimiser in optimisers:
            for group in optimiser.param_groups:
                group["lr"] = rate * min(1, (step + 1) / _WARMUP_STEPS, (1 - step / steps) / _COOLDOWN)
            optimiser.step()
        step += 1
        for key, value in weights.items():  # an average over roughly the last 2% of the steps so far
            if value.is_floating_point():
                average[key].lerp_(value, min(1, 50 / step))
        recent.append(torch.stack(list(terms.values())).detach())

        now = time.monotonic()
        if step == steps or now > min(run.deadline, saved_at + _SAVE_EVERY_SECONDS):
            spent = cpu_seconds + time.process_time() - started
            states = [optimiser.state_dict() for optimiser in optimisers]
            progress = {"step": step, "cpu_seconds": spent}
            run.save(name, {**progress, "weights": weights, "average": average, "optimisers": states})
            means = zip(terms, torch.stack(recent).mean(dim=0).tolist(), strict=True)
            report = "  ".join(f"{term} {value:.4f}" for term, value in means)
            print(f"{name} {step}/{steps}  {spent:.0f} CPU s  {report}", file=sys.stderr, flush=True)
            saved_at, recent = now, []
            if now > run.deadline:
                raise Paused(name)
