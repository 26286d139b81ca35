"""Edits of a photo whose answer is known: some break a limb, some spoil an object, and one is harmless.

A picture is uint8 RGB [H, W, 3], and a bone is its two ends, [2, 2], the one nearer the trunk first.
"""

from collections.abc import Callable

import cv2
import numpy as np

Edit = tuple[np.ndarray, np.ndarray]  # the picture, and where it was edited: bool [H, W]


def wobbled(image: np.ndarray, seed: int, pixels: float) -> np.ndarray:
    """Smoothly displaced by about `pixels`."""
    rng, (y, x) = np.random.default_rng(seed), np.indices(image.shape[:2], np.float32)
    coarse = np.float32(pixels * rng.normal(size=(2, 5, 5)))
    dx, dy = (cv2.resize(each, image.shape[1::-1], interpolation=cv2.INTER_CUBIC) for each in coarse)
    return _remapped(image, x + dx, y + dy)


def extra(image: np.ndarray, bone: np.ndarray, rng: np.random.Generator) -> Edit:
    """A second limb grows from the same joint."""
    turn = cv2.getRotationMatrix2D(bone[0].tolist(), rng.choice([-1, 1]) * rng.uniform(35, 70), 1)
    return copied(image, image, bone, turn)


def missing(image: np.ndarray, bone: np.ndarray, rng: np.random.Generator) -> Edit:
    """What lies beside the limb covers it."""
    (y, x), (dx, dy) = np.indices(image.shape[:2]), 0.7 * rng.choice([-1, 1]) * (bone[1] - bone[0])
    return _blended(image, _remapped(image, x + dy, y - dx), capsule(image, bone, start=0.3, radius=0.27))


def twisted(image: np.ndarray, bone: np.ndarray, rng: np.random.Generator) -> Edit:
    """A swirl about the limb's far half."""
    (y, x), side = np.indices(image.shape[:2]), rng.choice([-1, 1])
    cx, cy = bone[0] + (bone[1] - bone[0]) * rng.uniform(0.5, 1)
    distance = np.hypot(x - cx, y - cy) / (0.8 * length(bone))
    turned = (x - cx + 1j * (y - cy)) * np.exp(1.8j * side * np.clip(1 - distance, 0, 1) ** 2)
    return _remapped(image, cx + turned.real, cy + turned.imag), distance < 0.8


def detached(image: np.ndarray, bone: np.ndarray, rng: np.random.Generator) -> Edit:
    """The limb floats beside its place, clear of its joint."""
    rest, hole = erased(image, capsule(image, bone, start=0.15) > 0.5, np.zeros(image.shape[:2], bool))
    (dx, dy), side = bone[1] - bone[0], rng.choice([-1, 1]) * rng.uniform(0.3, 0.5)
    shift = np.array([[1, 0, 0.25 * dx + side * dy], [0, 1, 0.25 * dy - side * dx]])
    result, where = copied(rest, image, bone, shift)
    return result, where | hole


DAMAGES: dict[str, Callable[[np.ndarray, np.ndarray, np.random.Generator], Edit]] = {
    each.__name__: each for each in (extra, missing, twisted, detached)
}


def erased(image: np.ndarray, mask: np.ndarray, keep: np.ndarray) -> Edit:
    """`mask` filled in from the background. The pixels of `keep` neither change nor lend their colour."""
    where = (cv2.dilate(np.uint8(mask), np.ones((5, 5))) > 0) & ~keep
    hole = cv2.dilate(np.uint8(where | keep), np.ones((9, 9)))
    filled = cv2.inpaint(np.ascontiguousarray(image[::4, ::4]), hole[::4, ::4].copy(), 3, cv2.INPAINT_TELEA)
    return _blended(image, cv2.resize(filled, image.shape[1::-1]), np.float32(where))


def redrawn(image: np.ndarray, bone: np.ndarray, place: np.ndarray) -> Edit:
    """With the limb at `bone` drawn again at the bone `place`, in front of whatever is there."""
    warp, _ = cv2.estimateAffinePartial2D(np.float32(bone), np.float32(place))
    return copied(image, image, bone, warp)


def copied(image: np.ndarray, source: np.ndarray, bone: np.ndarray, warp: np.ndarray) -> Edit:
    """`image` under the limb at `bone` of `source`, which the affine `warp` moves."""
    size = image.shape[1::-1]
    moved = cv2.warpAffine(source, warp, size, borderMode=cv2.BORDER_REFLECT)
    return _blended(image, moved, cv2.warpAffine(capsule(image, bone), warp, size))


def length(bone: np.ndarray) -> float:
    return float(np.linalg.norm(bone[1] - bone[0]))


def capsule(image: np.ndarray, bone: np.ndarray, start: float = 0, radius: float = 0.2) -> np.ndarray:
    """A soft mask of a limb with its hand or foot. `start` and `radius` are in the bone's lengths."""
    mask, pixels = np.zeros(image.shape[:2], np.float32), radius * length(bone)
    near, far = (np.int32(bone[0] + share * (bone[1] - bone[0])).tolist() for share in (start, 1.4))
    cv2.line(mask, near, far, 1, max(2, int(2 * pixels)))
    return cv2.GaussianBlur(mask, (0, 0), max(0.8, pixels / 8))


def _blended(image: np.ndarray, top: np.ndarray, opacity: np.ndarray) -> Edit:
    return cv2.blendLinear(image, top, 1 - opacity, opacity), opacity > 0.5


def _remapped(image: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return cv2.remap(image, np.float32(x), np.float32(y), cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
