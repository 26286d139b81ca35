"""Which models to load and how to run them, as one value. torch is not imported, so refusals are instant."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, get_args

from hoifast.errors import InputError, Option
from hoifast.files import absolute, exists
from hoifast.loading.adapter import Adapter
from hoifast.loading.bundle import BUILT_IN, bundle_of
from hoifast.loading.files import fingerprint, read_header
from hoifast.loading.layout import WholePipeline
from hoifast.loading.pipeline_folder import locate_pipeline
from hoifast.loading.source import DEFAULT_MODELS, Lora, ModelTask, Source, locate, place_of
from hoifast.request import DtypeName, EngineName

if TYPE_CHECKING:
    import torch

SET_NAME = re.compile(r"[\w.-]{1,100}")
PERCEPTION_OPTIONS = "detector", "pose_model", "hand_model", "animal_model"


@dataclass(frozen=True)
class ModelSpec:
    """The arguments of `Pipeline.load`, checked. Paths are absolute, so another process can load it."""

    model: str | Path | None = None
    revision: str | None = None  # of a hub model: a commit, a tag or a branch
    task: ModelTask | None = None
    engine: EngineName = "auto"
    device: str | torch.device = "auto"
    dtype: DtypeName = "auto"
    loras: tuple[Lora, ...] = ()
    # As they were given: their files are opened as each set loads, so that a bad one harms no other set.
    lora_sets: Mapping[str, tuple[Lora | str | Path, ...]] = field(default_factory=dict, hash=False)
    model_config: str | Path | None = None
    vae: str | Path | None = None
    clip_skip: int | None = None
    embeddings: tuple[Path, ...] = ()
    inpaint_model: str | Path | None = None
    adapter: str | Path | None = None
    adapter_lora: float = 1.0
    safety_checker: bool = True
    batch_size: int | None = None
    detector: Any = None  # each of these four is a file, an object that does the work, or None: the default
    pose_model: Any = None
    hand_model: Any = None
    animal_model: Any = None

    # What `resolved` adds.
    name: str | None = field(default=None, repr=False)  # for results and stored settings: never a path
    inpaint_name: str | None = field(default=None, repr=False)

    @classmethod
    def of(cls, *, loras: Iterable[Lora | str | Path] | Lora | str | Path = (), **options: Any) -> Self:
        """From options as a user gives them."""
        if unknown := options.keys() - set(OPTIONS):
            raise InputError(f"there is no option {min(unknown)!r}", field=min(unknown))
        for name, allowed in ("engine", EngineName), ("dtype", DtypeName), ("task", ModelTask):
            if (value := options.get(name)) not in (None, *get_args(allowed)):
                choices = ", ".join(get_args(allowed))
                raise InputError(Option(name), f" should be one of {choices}, not {value!r}")
        check_batch_size(options.get("batch_size"))
        if (skip := options.get("clip_skip")) is not None and skip < 1:
            raise InputError(
                Option("clip_skip"), f" should be at least 1, which is the last layer, not {skip}"
            )
        options["embeddings"] = tuple(map(_embedding, _listed(options.get("embeddings") or ())))
        sets = options.get("lora_sets") or {}
        options["lora_sets"] = {_set_name(name): _listed(each) for name, each in sets.items()}
        for name in ("model", "model_config", "vae", "inpaint_model", "adapter", *PERCEPTION_OPTIONS):
            given = options.get(name)
            is_path = isinstance(given, str | Path) and given not in ("", "none", *BUILT_IN)
            if is_path and exists(path := absolute(str(given))):
                options[name] = path
        model = options.get("model")
        if isinstance(model, str) and "@" in model and options.get("revision") is None:
            place_of(model)  # a mistyped path is refused as it was written
            options["model"], _, options["revision"] = model.partition("@")
        if options.get("revision") is not None and (model in BUILT_IN or isinstance(model, Path)):
            raise InputError(Option("revision"), f" goes with a hub name, and {model} is a local model")
        given_options = {name: value for name, value in options.items() if value is not None}
        return cls(loras=tuple(map(Lora.parse, _listed(loras))), **given_options)

    def resolved(self) -> Self:
        """With the defaults filled in, and with a bundle as the files that it names."""
        if self.name is not None:
            return self
        model = DEFAULT_MODELS[self.task or "generate"] if self.model is None else self.model
        own, inpaint_model = bundle_of(model), self.inpaint_model  # None: `model` does the inpainting too
        if inpaint_model is None and self.adapter != "none" and (self.adapter or own.inpaint):
            inpaint_model = model if own.inpaint else DEFAULT_MODELS["inpaint"]
        inpainting = bundle_of(inpaint_model)
        checkpoint = getattr(own, self.task or "generate") or model
        return replace(
            self,
            model=checkpoint,
            name=_name(model),
            model_config=bundle_of(self.model_config).generate or self.model_config,
            inpaint_model=inpainting.inpaint or inpaint_model,
            inpaint_name=_name(inpaint_model or model),
            adapter=self.adapter or inpainting.adapter,
            detector=self.detector or own.detector,
            pose_model=self.pose_model or own.pose_model,
        )

    @property
    def makes_photos(self) -> bool:
        """If so, its edits borrow a safety checker. Only the built-in models are known to draw cartoons."""
        model = self.resolved().model
        return not (isinstance(model, Path) and model.parent in BUILT_IN.values())

    def pinned(self, stored: str | None = None) -> Self:
        """With a hub model's `revision` as a commit. A resumed run gives the one that it `stored`.

        A revision that the caller chose comes first. Only the model's index is downloaded.
        """
        place = self._place(self.revision or stored)
        if isinstance(place, Path):
            return self
        from hoifast.loading.hub import index_of  # 0.4 s of imports that a local model does without

        return replace(self, revision=index_of(place).parent.name)

    def for_inpainting(self) -> Self:
        """The second checkpoint's spec, if `resolved` has one. It has none of the first one's additions."""
        spec = self.resolved()
        return replace(
            spec,
            model=spec.inpaint_model,
            name=spec.inpaint_name,
            revision=None,
            task="inpaint",
            loras=(),
            lora_sets={},
            model_config=None,
            vae=None,
            clip_skip=None,
            embeddings=(),
        )

    def locate(self, half: bool = False) -> Source:
        """The checkpoint's files, downloaded if need be: with `half`, in fp16 where the hub has that."""
        spec = self.resolved()
        return locate(
            self._place(self.revision),
            task=spec.task,
            safety_checker=spec.safety_checker,
            config=spec.model_config,
            vae=spec.vae,
            half=half,
        )

    def locate_pipeline(self, half: bool = False) -> Path | None:
        """The folder of a family that diffusers runs, such as FLUX. None for those that `locate` finds."""
        folder = locate_pipeline(self._place(self.revision), half)
        for name in "model_config", "vae", "clip_skip", "embeddings", "lora_sets":
            if folder and getattr(self, name):
                raise InputError(Option(name), " is for Stable Diffusion 1.x, 2.x and XL: leave it out")
        return folder

    def open_adapter(self) -> Adapter | None:
        folder, scale = self.resolved().adapter, self.adapter_lora
        if folder is not None and folder != "none":
            adapter = Adapter.open(folder)
            lora = replace(adapter.lora, scale=scale) if adapter.lora and scale else None
            return replace(adapter, lora=lora)
        if scale != 1:
            remedy = "give ", Option("adapter", "DIR"), ", which `hoifast train` makes"
            raise InputError(Option("adapter_lora"), " needs an adapter: ", *remedy)
        return None

    def fingerprint(self) -> dict[str, Any]:
        """What decides the images: local files by content, wherever they lie, and hub models by commit."""
        place, adapter = self._place(None), self.open_adapter()
        additions = {  # left out where unused, as in the runs that were stored before they existed
            "vae": self.vae and fingerprint(*self.locate().vae.weights),
            "clip_skip": self.clip_skip,
            "embeddings": [[file.stem, fingerprint(file)] for file in self.embeddings],
        }
        return {
            "model": self.content() if isinstance(place, Path) else place,
            "revision": self.pinned().revision,
            "loras": [[fingerprint(*lora.files), lora.scale] for lora in self.loras],
            "adapter": adapter
            and fingerprint(*adapter.controlnet.weights, *(adapter.lora.files if adapter.lora else ())),
            "adapter_lora": self.adapter_lora,
            "safety_checker": self.safety_checker,
            **{name: _perception_fingerprint(name, getattr(self, name)) for name in PERCEPTION_OPTIONS},
            **{name: value for name, value in additions.items() if value},
        }

    def content(self) -> str:
        """The fingerprint of the checkpoint's files."""
        if folder := self.locate_pipeline():
            return fingerprint(*WholePipeline().files_in(folder))
        return self.locate().fingerprint()

    def _place(self, revision: str | None) -> Path | str:
        model = self.resolved().model
        assert model is not None
        place = place_of(model)
        return f"{place}@{revision}" if revision and isinstance(place, str) else place


OPTIONS = tuple(each.name for each in fields(ModelSpec) if each.repr)


def check_batch_size(batch_size: int | None) -> None:
    if batch_size is not None and batch_size < 1:
        raise InputError(Option("batch_size"), f" should be at least 1, not {batch_size}")


def _listed(given: Any) -> tuple[Any, ...]:
    return (given,) if isinstance(given, Lora | str | Path) else tuple(given)


def _set_name(name: str) -> str:
    if not (isinstance(name, str) and SET_NAME.fullmatch(name)):
        raise InputError(
            f"a LoRA set's name should be up to 100 letters, digits, dots, dashes or _, not {name!r}",
            field="lora_sets",
        )
    return name


def _embedding(file: str | Path) -> Path:
    shapes = read_header(path := absolute(file)).shapes
    if not 0 < len(shapes) <= 16 or any(len(shape) not in (1, 2) for shape in shapes.values()):
        raise InputError(f"{path} is no textual inversion: give a file of a few vectors", field="embeddings")
    return path


def _name(model: str | Path) -> str:
    return model.name if isinstance(model, Path) else model.partition("@")[0]


def _perception_fingerprint(option: str, given: object) -> str:
    if not isinstance(given, str | Path):
        return "default" if given is None else type(given).__name__
    if not absolute(given).is_file():
        raise InputError(
            f"there is no file {given}: correct ", Option(option), ", or leave it out", field=option
        )
    return fingerprint(absolute(given))
