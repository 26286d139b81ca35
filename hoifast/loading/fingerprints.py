"""How a resumed run knows its weights again. Users' folders store these values, so they must never change."""

from pathlib import Path

from hoifast.loading.source import Source
from hoifast_engines.digests import digest_of, file_digest


def fingerprint(*files: Path) -> str:
    """Of their content in this order, whatever their names and places."""
    return digest_of([file_digest(file) for file in files])


def model_fingerprint(source: Source) -> str:
    second = source.text_encoder_2.weights if source.text_encoder_2 else ()
    return fingerprint(*source.files, *source.text_encoder.weights, *second)
