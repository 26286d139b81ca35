"""Does the interaction scorer tell right verbs from wrong ones, in rendered and in generated pictures?"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from hoifast import Pipeline, Request
from hoifast.perception.perceiver import Perceiver
from hoifast.perception.verbs import Query, load_scorer
from tools.mini.render.interactions import INTERACTIONS, Interaction
from tools.mini.render.scene import render
from tools.mini.study import load_perceiver, load_pipeline, look, share_interval, table
from tools.mini.train.verbs import idle_scene

_ACTIONS = "ride", "kick", "carry"


def _pictures(pipe: Pipeline, seeds: range) -> Iterator[tuple[str, Image.Image, Interaction]]:
    interactions = [INTERACTIONS[seed % len(INTERACTIONS)] for seed in seeds]
    drafts = (
        Request(each.captions[1], seed=seed, rounds=0, steps=20)
        for seed, each in zip(seeds, interactions, strict=True)
    )
    for seed, interaction, draft in zip(seeds, interactions, pipe.stream(drafts), strict=True):
        idle = idle_scene(seed)
        yield "rendered", Image.fromarray(render(seed, interaction).image), interaction
        yield "generated", draft.image, interaction
        yield "rendered with no interaction", Image.fromarray(idle.image), idle.interaction


def _query(perceiver: Perceiver, image: Image.Image, interaction: Interaction) -> Query | None:
    """With the segmenter's boxes, as in synthesis. None if it misses the person or the object."""
    scene, name = look(perceiver, image, interaction), interaction.object.name
    if not scene.people or [thing.label for thing in scene.objects] != [name]:
        return None
    return Query(image, scene.people[0].box, scene.objects[0].box, name, (*interaction.verbs, *_ACTIONS))


def verbs(model: Path, seeds: range, device: str) -> str:
    """A Markdown table of the shares of labels that pass the scorer's threshold."""
    scorer, perceiver = load_scorer(model / "verbs.onnx", device), load_perceiver(model, device)
    passed: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    with load_pipeline(model, device) as pipe:
        for kind, image, interaction in _pictures(pipe, seeds):
            if query := _query(perceiver, image, interaction):
                passes = {verb: score >= scorer.threshold for verb, score in scorer([query])[0].items()}
                passed[kind]["own"].append(passes[interaction.verbs[0]])
                passed[kind]["other"] += [passes[verb] for verb in _ACTIONS if verb not in interaction.verbs]
                if "ride" in interaction.verbs:
                    passed[kind]["riding"].append(passes["kick"] or passes["carry"])
    heads = ["Pictures", "Count", "The captioned verb", "Another verb", "Riding as kick or carry"]
    rows = [
        [kind, len(own["own"]), *(share_interval(own[label]) for label in ("own", "other", "riding"))]
        for kind, own in passed.items()
    ]
    return table(heads, rows)
