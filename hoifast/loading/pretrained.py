"""Loads the models that transformers itself runs: the filter's detectors, and the benchmark's networks."""

from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging


def load_pretrained(kind: Any, place: str | Path, **options: Any) -> Any:
    """`kind.from_pretrained` in fp32, from safetensors alone, with no bar and no table of unused weights."""
    verbosity = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda _, args, kwargs: logging.EmptyTqdm(*args, **kwargs))
    logging.set_verbosity_error()
    try:
        network, report = kind.from_pretrained(
            place,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
    if report["missing_keys"]:  # which transformers has filled with random numbers
        raise ValueError(f"it lacks the weight {min(report['missing_keys'])}")
    return network
