import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from hoifast import HoifastError, InputError
from hoifast.boxes import iou
from hoifast.data.categories import OBJECTS, find
from hoifast.data.hico import Pair
from hoifast.imaging.reading import read_image
from hoifast.synthesis.detectors import load_detector
from hoifast.synthesis.models import WorkerSpec
from tests.support.checkpoints import SHARED, needs_shared
from tests.support.grounding_dino import write_grounding_dino
from tests.support.hub import hub_model
from tests.synthesis.stand_ins import target_of

CPU = torch.device("cpu")


@needs_shared
def test_detr_accepts_a_real_skier_for_skis_and_not_for_a_bicycle(capfd):
    detector = load_detector(str(hub_model("facebook/detr-resnet-50")), CPU)
    assert capfd.readouterr() == ("", "")
    assert all(map(detector.knows, OBJECTS))
    assert not detector.knows("unicycle")
    photo = read_image(SHARED / "coco/000000000785.jpg")
    person, skis = (281, 45, 500, 392), (200, 355, 625, 410)  # the person's box is COCO's
    skiing, cycling = (Pair(person, skis, find("ride", name)) for name in ("skis", "bicycle"))
    skiing, cycling = target_of(skiing, [skiing]), target_of(cycling, [cycling])
    people, things, bicycles = detector(
        [(photo, "person", 0.5), (photo, "skis", 0.45), (photo, "bicycle", 0.45)]
    )

    verdict, (pair,) = skiing.judge(people, things)
    assert (verdict, pair.category.prompt) == ("accepted", "a photo of a person riding skis")
    assert iou(pair.person, person) > 0.9
    assert iou(pair.object, skis) > 0.5
    assert cycling.judge(people, bicycles) == ("no object", [])


@pytest.fixture(scope="module")
def grounding_dino(tmp_path_factory):
    write_grounding_dino(folder := tmp_path_factory.mktemp("dino"))
    return folder


def noise(seed, width, height):
    pixels = torch.randint(256, (height, width, 3), generator=torch.Generator().manual_seed(seed))
    return Image.fromarray(pixels.byte().numpy())


def test_grounding_dino_finds_in_a_mixed_batch_what_transformers_finds_alone(grounding_dino):
    wide, tall = noise(0, 80, 60), noise(1, 50, 70)
    queries = [(wide, "person", 1e-4), (tall, "person", 1e-4), (wide, "sports ball", 1e-4)]
    detector = load_detector(str(WorkerSpec.of(grounding_dino).detector), CPU)
    assert detector.knows("unicycle")
    model = transformers.GroundingDinoForObjectDetection.from_pretrained(grounding_dino)
    for (image, name, _), found in zip(queries, detector(queries), strict=True):
        with torch.no_grad():
            outputs = model(**detector.processor(image, f"{name}.", return_tensors="pt"))
        scores, size = outputs.logits[0].sigmoid().amax(1), torch.tensor(image.size)
        centres, sides = outputs.pred_boxes[0].chunk(2, dim=1)
        boxes = torch.cat([centres - sides / 2, centres + sides / 2], dim=1).clamp(0, 1) * size.repeat(2)
        assert [each.score for each in found] == pytest.approx(scores.tolist(), abs=1e-4)
        torch.testing.assert_close(
            torch.tensor([each.box for each in found]).float(), boxes, atol=0.51, rtol=0
        )
        least = scores.sort().values[2:4].mean().item()
        assert len(detector([(image, name, least)])[0]) == 3


def test_a_detector_out_of_memory_says_what_to_do(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    detector = load_detector(str(WorkerSpec.of("mini").detector), CPU)
    monkeypatch.setattr(detector, "segmenter", exhausted)
    with pytest.raises(HoifastError, match="smaller `batch_size`"):
        detector([(noise(0, 8, 8), "person", 0.5)])


def test_a_detector_that_lacks_weights_or_cannot_be_had_is_refused(grounding_dino, tmp_path):
    for path in grounding_dino.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    weights = load_file(grounding_dino / "model.safetensors")
    del weights["model.text_projection.weight"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(HoifastError, match=r"lacks the weight model\.text_projection\.weight"):
        load_detector(str(tmp_path), CPU)
    with pytest.raises(HoifastError, match=r"^cannot load the detector some/name: [^\n]*`detector`[^\n]*$"):
        load_detector("some/name", CPU)  # the tests run offline
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    for name in tmp_path, tmp_path / "missing", "missing.onnx":
        with pytest.raises(InputError, match="is no detector"):
            WorkerSpec.of(name)
