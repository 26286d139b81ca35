"""Stanford 40 Actions (Yao et al., 2011), and a sample of it with boxes and masks in COCO's format."""

import json
import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pycocotools import mask as rle
from transformers import AutoModelForObjectDetection, AutoProcessor, SamModel

from tools.photos.cases import MAX_PEOPLE, MIN_HEIGHT

DETECTOR, SEGMENTER = "facebook/detr-resnet-50", "facebook/sam-vit-base"
MIN_SCORE = 0.8
MAX_SIDE = 640  # as in COCO
TILE = 512  # SAM's input holds four photos of this size

Found = list[tuple[str, list[float]]]  # labels and boxes


def shuffled(root: Path, split: str, seed: int) -> list[str]:
    """The names of the photos in `split`, "train" or "test"."""
    names = sorted((root / "ImageSplits" / f"{split}.txt").read_text().split())
    random.Random(seed).shuffle(names)
    return names


class BoxFinder:
    def __init__(self) -> None:
        size = {"shortest_edge": 480, "longest_edge": 800}
        self.processor = AutoProcessor.from_pretrained(DETECTOR, size=size)
        self.model = AutoModelForObjectDetection.from_pretrained(DETECTOR).to(
            memory_format=torch.channels_last
        )

    @torch.inference_mode()
    def __call__(self, image: Image.Image) -> Found:
        output = self.model(**self.processor(images=image, return_tensors="pt"))
        (found,) = self.processor.post_process_object_detection(output, MIN_SCORE, [image.size[::-1]])
        boxes = np.clip(found["boxes"].numpy(), 0, image.size * 2).tolist()
        return list(zip(map(self.model.config.id2label.get, found["labels"].tolist()), boxes, strict=True))


def _suitable(root: Path, seed: int) -> Iterator[tuple[str, Image.Image, Found]]:
    find = BoxFinder()
    for name in shuffled(root, "test", seed):
        image = Image.open(root / "JPEGImages" / name).convert("RGB")
        image.thumbnail((MAX_SIDE, MAX_SIDE), Image.Resampling.LANCZOS)
        found = find(image)
        heights = [box[3] - box[1] for label, box in found if label == "person"]
        if 1 <= len(heights) <= MAX_PEOPLE and max(heights) > MIN_HEIGHT:
            yield name, image, found


@torch.inference_mode()
def _masks(
    model: SamModel, processor, images: list[Image.Image], found: list[Found]
) -> list[list[np.ndarray]]:
    """A mask for each box of up to four photos, which share one pass as the tiles of a mosaic."""
    mosaic, boxes, tiles = Image.new("RGB", (2 * TILE, 2 * TILE)), [], []
    for index, (image, things) in enumerate(zip(images, found, strict=True)):
        zoom, (top, left) = TILE / max(image.size), TILE * np.array(divmod(index, 2))
        width, height = round(zoom * image.width), round(zoom * image.height)
        mosaic.paste(image.resize((width, height)), (left, top))
        boxes += [(zoom * np.array(box) + [left, top] * 2).tolist() for _, box in things]
        tiles.append((left, top, left + width, top + height))
    inputs = processor(mosaic, input_boxes=[boxes], return_tensors="pt")
    features = model.get_image_embeddings(inputs.pixel_values)
    output = model(image_embeddings=features, input_boxes=inputs.input_boxes.float(), multimask_output=False)
    logits = (Image.fromarray(each.numpy()).resize(mosaic.size) for each in output.pred_masks[0, :, 0])
    return [
        [np.array(each.resize(image.size, box=tile)) > 0 for each in islice(logits, len(things))]
        for image, things, tile in zip(images, found, tiles, strict=True)
    ]


def write_sample(root: Path, folder: Path, count: int, seed: int) -> None:
    """The first `count` test photos, in a seeded order, that show one to four people, one of them large."""
    model, processor = SamModel.from_pretrained(SEGMENTER), AutoProcessor.from_pretrained(SEGMENTER)
    folder.mkdir(parents=True, exist_ok=True)
    photos, images, annotations, labels = islice(_suitable(root, seed), count), [], [], {}
    while four := list(islice(photos, 4)):
        _, pictures, found = map(list, zip(*four, strict=True))
        for (name, image, things), masks in zip(four, _masks(model, processor, pictures, found), strict=True):
            name = Path(name).with_suffix(".png").name
            image.save(folder / name, compress_level=1)
            images.append(
                {"id": len(images), "file_name": name, "width": image.width, "height": image.height}
            )
            for (label, (x1, y1, x2, y2)), mask in zip(things, masks, strict=True):
                encoded = rle.encode(np.asfortranarray(mask, np.uint8))
                annotations.append(
                    {
                        "id": len(annotations),
                        "image_id": images[-1]["id"],
                        "category_id": labels.setdefault(label, len(labels)),
                        "bbox": [x1, y1, x2 - x1, y2 - y1],
                        "area": int(mask.sum()),
                        "segmentation": encoded | {"counts": encoded["counts"].decode()},
                        "iscrowd": 0,
                    }
                )
        categories = [{"id": index, "name": label} for label, index in labels.items()]
        coco = {"images": images, "annotations": annotations, "categories": categories}
        (folder / "instances.json").write_text(json.dumps(coco))
