"""What a loaded model's pictures say of it, with the hashes by which A1111 and Civitai know files."""

import hashlib
from pathlib import Path
from typing import Any

from hoifast.loading.fingerprints import model_fingerprint
from hoifast.loading.source import Source
from hoifast.loading.spec import ModelSpec
from hoifast_engines.digests import file_digest


def identity(spec: ModelSpec, source: Source) -> dict[str, Any]:
    """The fields of `Origin` that tell the weights apart. A large file is read once, and then remembered."""
    fields = additions(spec) | {"revision": source.revision}
    if source.revision is None:
        fields["model_hash"] = (
            file_digest(source.path) if source.single_file else model_fingerprint(source)
        )[:10]
    if spec.vae is not None:
        name = spec.vae.name if isinstance(spec.vae, Path) else spec.vae
        fields |= {"vae": name, "vae_hash": file_digest(source.vae.weights[0])[:10]}
    return fields


def additions(spec: ModelSpec) -> dict[str, Any]:
    """The fields of `Origin` that need no checkpoint."""
    return {
        "model": spec.name,
        "loras": tuple((lora.path.name, lora.scale) for lora in spec.loras),
        "lora_hashes": tuple(_tensors_digest(lora.path)[:12] for lora in spec.loras),
        "clip_skip": spec.clip_skip,
        "embeddings": tuple((file.stem, file_digest(file)[:12]) for file in spec.embeddings),
    }


def _tensors_digest(path: Path) -> str:
    """SHA-256 of a safetensors file after its header, so that edited metadata leaves it the same."""
    with path.open("rb") as file:
        file.seek(8 + int.from_bytes(file.read(8), "little"))
        return hashlib.file_digest(file, "sha256").hexdigest()
