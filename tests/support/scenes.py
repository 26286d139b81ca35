"""A fixed scene, so that both guidance terms run whatever the picture shows."""

import numpy as np

from hoifast.perception.instances import Instance

# A person who reaches for a horse: COCO's joints as (x, y) in eighths of the image, and confidence.
# Two joints lie in the default confidence band, and one under the confidence that contacts ask for.
POSE = np.array(
    [
        [2.0, 1.0, 0.95],
        [2.1, 0.9, 0.93],
        [1.9, 0.9, 0.92],
        [2.3, 1.0, 0.85],
        [1.7, 1.0, 0.20],
        [2.6, 2.0, 0.90],
        [1.4, 2.0, 0.88],
        [3.2, 3.1, 0.80],
        [1.0, 3.0, 0.82],
        [4.0, 4.0, 0.65],
        [0.9, 4.1, 0.78],
        [2.4, 4.4, 0.86],
        [1.6, 4.4, 0.84],
        [2.5, 5.7, 0.79],
        [1.4, 5.7, 0.76],
        [2.6, 7.0, 0.81],
        [1.0, 7.0, 0.45],
    ]
)
LEFT_WRIST, RIGHT_ANKLE = 9, 16


def rectangle(label, box, size, score=0.9, joints=None):
    """An instance that fills its box (x1, y1, x2, y2) in an image of `size` (H, W)."""
    x1, y1, x2, y2 = map(int, box)
    mask = np.zeros(size, bool)
    mask[y1:y2, x1:x2] = True
    return Instance(label, score, tuple(map(float, box)), mask, joints)


def fixed_instances(height, width):
    """The person and the horse.

    Late masks keep only what is within about a pixel of a map's peak in a 64 px image. So both peaks, the
    weakest joint and the horse's corner, sit on pixels that latent pixels take: multiples of 8.
    """
    eighth = np.array([width, height]) / 8
    joints = POSE * [*eighth, 1]
    peaks = [LEFT_WRIST, RIGHT_ANKLE]
    joints[peaks, :2] = joints[peaks, :2] // 8 * 8
    corner = joints[LEFT_WRIST, :2].copy()
    joints[LEFT_WRIST, :2] -= eighth * [0.04, 0.015]  # near the corner, at unequal distances from its sides
    size = (height, width)
    return [
        rectangle("person", [*eighth * [0.6, 0.5], *eighth * [4, 7.5]], size, 0.99, joints),
        rectangle("horse", [*corner, *eighth * [7.5, 7]], size),
    ]


class FixedDetector:
    """Finds `fixed_instances` in every image. The person has joints, so no pose model is loaded."""

    def __call__(self, images):
        return [fixed_instances(*images.shape[-2:]) for _ in images]
