"""Fetches the needed files of a model on the Hugging Face hub into the hub's own cache."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download, try_to_load_from_cache

from hoifast.errors import HoifastError, InputError
from hoifast.loading.files import Incomplete, check_whole, read_json
from hoifast.loading.layout import INDEX, Needs
from hoifast_engines.errors import one_line

_CAUSES = {  # subclasses before their bases
    errors.OfflineModeIsEnabled: "it is not complete in the cache and HF_HUB_OFFLINE is set",
    errors.GatedRepoError: "it is gated (accept its terms on the hub and run `hf auth login`)",
    errors.RepositoryNotFoundError: "it is neither a folder here nor a model on the hub that you can read",
}


def fetch(name: str, needs: Needs) -> Path:
    """The model's folder in the cache. The hub is asked only if something needed is not there."""
    cached = try_to_load_from_cache(name, INDEX)
    if isinstance(cached, str):
        with suppress(Incomplete):
            needs.files_in(Path(cached).parent)
            return Path(cached).parent
    try:
        return _download(name, needs)
    except InputError:
        raise
    except Exception as error:  # the hub's HTTP client, its Xet client and the disk share no base class
        detail = f"{type(error).__name__}: {one_line(error)}"
        cause = next((text for kind, text in _CAUSES.items() if isinstance(error, kind)), detail)
        if needs.safety_checker and not needs.weights:
            raise HoifastError(
                f"cannot download the safety checker of {name}: {cause}; "
                "use a model that has its own, or pass --no-safety-checker"
            ) from error
        remedy = "a local copy with --model DIR"
        if not needs.weights:
            remedy = f"local configs with --model-config DIR, {remedy}"
        raise HoifastError(f"cannot download {name}: {cause}; give {remedy}, or try --model mini") from error


def _download(name: str, needs: Needs) -> Path:
    info = HfApi().model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    listing = {sibling.rfilename for sibling in info.siblings or ()}
    if INDEX not in listing:
        raise InputError(
            f"{name} is not in diffusers' layout; download its .safetensors file and give that file's path"
        )
    index = _whole(name, INDEX, revision="main")  # asking for the branch records its commit in the cache
    for file in needs.select(name, read_json(index), listing):
        _whole(name, file, revision=index.parent.name)
    return index.parent


def _whole(name: str, file: str, revision: str) -> Path:
    path = Path(hf_hub_download(name, file, revision=revision))
    try:
        check_whole(path)
    except Incomplete:  # the hub trusts its cache, even a copy of it that was cut off
        hf_hub_download(name, file, revision=revision, force_download=True)
    return path
