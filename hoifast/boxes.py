"""Boxes are (x1, y1, x2, y2) in pixels from 0. They end before x2 and y2."""

Box = tuple[float, float, float, float]


def area(box: Box) -> float:
    return max(0, box[2] - box[0]) * max(0, box[3] - box[1])


def overlap(first: Box, second: Box) -> float:
    """The area that they have in common."""
    (a1, b1, a2, b2), (x1, y1, x2, y2) = first, second
    return area((max(a1, x1), max(b1, y1), min(a2, x2), min(b2, y2)))


def iou(first: Box, second: Box) -> float:
    common = overlap(first, second)
    return common and common / (area(first) + area(second) - common)


def union(*boxes: Box) -> Box:
    """The least box that holds them all."""
    x1, y1, x2, y2 = zip(*boxes, strict=True)
    return min(x1), min(y1), max(x2), max(y2)
