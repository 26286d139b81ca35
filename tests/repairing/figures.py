"""A drawn figure whose joints are dots that spell their confidence, and models that read it back."""

import numpy as np
from PIL import Image, ImageDraw

from hoifast import Instance, PoseCritic

SIDE, BONE = 320, 40
LEFT_ELBOW, LEFT_WRIST, LEFT_KNEE, LEFT_ANKLE = 7, 9, 13, 15
_LEFT = [(8, -8), (18, -2), (20, 40), (60, 40), (100, 40), (12, 110), (20, 150), (20, 190)]
JOINTS = np.array([(0, 0), *((side * x, y) for x, y in _LEFT for side in (1, -1))]) + np.array([140, 60])
MIRRORED = [0, *(index + 1 if index % 2 else index - 1 for index in range(1, 17))]
BALL, SKIN, STRANGER, SHIRT = (0, 200, 0), (90, 60, 0), (0, 200, 200), (0, 0, 160)
IN_HAND = 246, 80, 286, 120


def figure(confidences=(), *, rest=0.6, shirt=SHIRT, ball=IN_HAND, shapes=()):
    """`confidences` maps joints to their own. `shapes` are more rectangles, each a box and a colour."""
    image = Image.new("RGB", (SIDE, SIDE), (128, 128, 128))
    draw = ImageDraw.Draw(image)
    for box, colour in [((112, 84, 168, 175), shirt), *([(ball, BALL)] if ball else []), *shapes]:
        draw.rectangle(box, colour)
    for index, (x, y) in enumerate(JOINTS.tolist()):
        level = round(250 * dict(confidences).get(index, rest))
        draw.rectangle((x - 3, y - 3, x + 3, y + 3), (255, 15 * index, level))
    return image


def pose_model(images, boxes):
    """As a real one does, it names the sides as they appear."""
    poses = np.zeros((len(images), 17, 3))
    for pose, image in zip(poses, images, strict=True):
        for index in range(17):
            rows, columns = np.nonzero((image[..., 0] == 255) & (image[..., 1] == 15 * index))
            if len(rows):
                pose[index] = columns.mean(), rows.mean(), np.median(image[rows, columns, 2]) / 250
        if pose[5, 0] < pose[6, 0]:
            pose[:] = pose[MIRRORED]
    return poses


def _instance(label, mask, joints=None):
    box = Image.fromarray(mask).getbbox()
    return [Instance(label, 0.9, tuple(map(float, box)), mask, joints)] if box else []


def detector(images):
    (pixels,) = images.permute(0, 2, 3, 1).numpy()
    ball, skin, stranger = ((pixels == colour).all(-1) for colour in (BALL, SKIN, STRANGER))
    body = Image.new("1", pixels.shape[1::-1])
    for box in (116, 44, 164, 256), (36, 92, 244, 108):
        ImageDraw.Draw(body).rectangle(box, 1)
    theirs = np.c_[JOINTS / 4 + [220, 110], np.full(17, 0.9)]
    people = _instance("person", np.array(body) | skin) + _instance("person", stranger, theirs)
    return [people + _instance("ball", ball)]


def critic(pose_model=pose_model, **options):
    return PoseCritic(detector, pose_model, **options)


def offering(*pictures):
    """A painter whose candidates are these whole pictures."""

    def paint(picture, mask, box, seeds, strengths):
        return [each.resize(picture.size, Image.Resampling.NEAREST, box) for each in pictures]

    return paint
