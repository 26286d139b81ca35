"""What each round saw, what it repaired, and what came of it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from hoifast.explain import canvas
from hoifast.explain.attempts import explain_attempts
from hoifast.explain.canvas import CONTACT, CONTOUR, MUTED, OUTLINE, PAPER, SOUND, UNSEEN, WEAK, Colour
from hoifast.imaging.composite import Composite, PixelBox
from hoifast.perception.findings import BONES, FACE, Finding, find
from hoifast.perception.scene import Scene
from hoifast.rounds import Round

Point = Sequence[float]
# Pairs of COCO's joints, beside the limbs' `BONES`.
FACE_LINES, TRUNK_LINES = ((3, 1), (1, 0), (0, 2), (2, 4)), ((5, 6), (5, 11), (6, 12), (11, 12))


def explain(rounds: Sequence[Round], best_round: int, title: str, start: str = "Draft") -> Image.Image:
    """A row for each round, or one for the draft if there was none. `start` names `rounds[0]`."""
    rows = [_row(rounds, index, best_round, start) for index in range(1, max(len(rounds), 2))]
    if rounds[-1].start is not None:
        rows += explain_attempts(_picture(rounds[-1].start), rounds[-1].attempts)
    if rounds[0].scene is not None:
        guided = any(entry.masks is not None for entry in rounds)
        rows.append(_legend(max(row.width for row in rows), with_masks=guided))
    return canvas.page(title, rows)


def _row(rounds: Sequence[Round], index: int, best_round: int, start: str) -> Image.Image:
    """What round `index` started from, what was found in that, and what the round made of it."""
    entry = rounds[index] if index < len(rounds) else None
    resampled = entry is not None and bool(entry.attempts)
    source = rounds.index(entry.start) if entry and entry.start else index - 1
    seen, scene = _picture(rounds[source]), rounds[source].scene
    # A returned image is marked once, where it first appears.
    panels = [_result_panel(rounds, source, start, returned=index == 1 and best_round == 0)]
    if scene is not None:
        findings = find(scene) if resampled else None
        panels += [_skeleton_panel(seen, scene, findings), _contact_panel(seen, scene)]
    if entry is not None:
        if entry.masks is not None:
            panels.append(_mask_panel(seen, entry.masks[:, 0], entry.box, "Pose mask", WEAK))
            panels.append(_mask_panel(seen, entry.masks[:, 1], entry.box, "Interaction mask", CONTACT))
        panels.append(_result_panel(rounds, index, start, returned=index == best_round))
    notes = ("This image was not analysed.",) if scene is None else () if resampled else scene.notes
    return canvas.row(panels, notes)


def _result_panel(rounds: Sequence[Round], index: int, start: str, *, returned: bool) -> Image.Image:
    tile, score = canvas.tile_of(_picture(rounds[index]).preview()), rounds[index].score
    heading = f"Round {index}" if index else start
    detail = "flagged" if rounds[index].flagged else "" if score is None else f"score {score:.3f}"
    if not returned:
        return canvas.panel(tile, heading, detail)
    canvas.mark_returned(tile)
    return canvas.panel(tile, f"{heading}, returned", detail, canvas.RETURNED)


def _skeleton_panel(picture: Composite, scene: Scene, findings: Sequence[Finding] | None) -> Image.Image:
    """The weak joints are among `findings` in a round of resampling, and else those that PIBG guides."""
    tile = canvas.backdrop(picture.preview())
    draw = ImageDraw.Draw(tile)
    low, high = scene.guidance.confidence_band if findings is None else scene.calibration.weak_band
    for number, person in enumerate(scene.people):
        joints = np.asarray(person.joints)
        points = _on_tile(joints, picture, tile)
        colours = [UNSEEN if each < low else WEAK if each <= high else SOUND for each in joints[:, 2]]
        for each in findings or ():
            if each.person == number and each.index < len(colours):
                colours[each.index] = WEAK if each.state == "weak" else UNSEEN
        placed = joints[:, 2] > 0  # the others' positions mean nothing
        for a, b in (*FACE_LINES, *TRUNK_LINES, *BONES):
            if placed[a] and placed[b]:
                middle = ((points[a][0] + points[b][0]) / 2, (points[a][1] + points[b][1]) / 2)
                for end in (a, b):
                    draw.line([points[end], middle], colours[end], 2 if colours[end] == UNSEEN else 5)
        for joint in sorted(np.flatnonzero(placed), key=lambda joint: colours[joint] == WEAK):  # weak on top
            _marker(draw, points[joint], colours[joint], 0.6 if joint in FACE else 1)
    guided = set(map(tuple, scene.pose_points[:, :2]))
    for joint in scene.part_joints[scene.part_joints[:, 2] > 0]:
        is_guided = tuple(joint[:2].astype(np.float32)) in guided
        colour = WEAK if is_guided else UNSEEN if joint[2] < low else SOUND
        _marker(draw, _on_tile(joint[None], picture, tile)[0], colour, 0.5)
    people = "1 person" if len(scene.people) == 1 else f"{len(scene.people)} people"
    weak = len(scene.pose_points) if findings is None else sum(each.state == "weak" for each in findings)
    return canvas.panel(tile, "Joints", f"{people}, {weak} weak")


def _contact_panel(picture: Composite, scene: Scene) -> Image.Image:
    tile = canvas.backdrop(picture.preview())
    draw = ImageDraw.Draw(tile)
    for contour in scene.contours:
        points = _on_tile(contour, picture, tile)
        draw.line([*points, points[0]], CONTOUR, 4, joint="curve")
    ends = _on_tile(scene.contacts, picture, tile)
    for pair in zip(ends[::2], ends[1::2], strict=True):
        draw.line(pair, CONTACT, 4)
    for end in ends:
        _marker(draw, end, CONTACT)
    labels = ", ".join(dict.fromkeys(instance.label for instance in scene.objects))
    return canvas.panel(tile, "Contacts", labels or "no object")


def _mask_panel(
    picture: Composite, masks: NDArray[np.bool_], box: PixelBox | None, heading: str, colour: Colour
) -> Image.Image:
    """`masks` is [steps, h, w]. It covers `box` of the image, or all of it."""
    tile = canvas.backdrop(picture.preview())
    corners = np.reshape(box or (0, 0, *picture.size), (2, 2)) * tile.size // picture.size
    canvas.shade(tile, masks.mean(axis=0), colour, tuple(corners.ravel().tolist()))
    widest = masks.mean(axis=(1, 2)).max()
    return canvas.panel(tile, heading, f"up to {widest:.1%}" if widest else "empty")


def _legend(width: int, *, with_masks: bool) -> Image.Image:
    meanings = {SOUND: "sound joint", WEAK: "weak", UNSEEN: "hidden", CONTOUR: "contour", CONTACT: "contact"}
    keys = [_key(colour, meaning) for colour, meaning in meanings.items()]
    if with_masks:
        ramp = Image.new("RGB", (160, 28), PAPER)
        for top, colour in enumerate((WEAK, CONTACT)):
            canvas.shade(ramp, np.linspace(0.02, 1, 8)[None], colour, (0, 14 * top, 160, 14 * top + 14))
        label = canvas.paragraph("masked in few steps ... in all", width, MUTED)
        keys.append(canvas.stack([canvas.stack([ramp], margin=6), label], gap=8, across=True))
    return canvas.stack(keys, gap=canvas.GUTTER * 2, across=True)


def _key(colour: Colour, text: str) -> Image.Image:
    swatch = Image.new("RGB", (canvas.LINE, canvas.LINE), PAPER)
    draw = ImageDraw.Draw(swatch)
    if colour == CONTOUR:
        draw.line([(4, 19), (canvas.LINE - 8, 19)], colour, 4)
    else:
        _marker(draw, (canvas.LINE / 2, 19), colour)
    return canvas.stack([swatch, canvas.paragraph(text, canvas.TILE_WIDTH, MUTED)], across=True)


def _marker(draw: ImageDraw.ImageDraw, point: Point, colour: Colour, scale: float = 1) -> None:
    """Shapes repeat what the colours say: weak joints are diamonds, and those out of view are rings."""
    x, y = point
    if colour == WEAK:
        draw.regular_polygon((x, y, 15 * scale), 4, rotation=45, fill=colour, outline=OUTLINE, width=2)
    elif colour == UNSEEN:
        draw.circle(point, 8 * scale, fill=OUTLINE, outline=colour, width=3)
    else:
        draw.circle(point, 9 * scale, fill=colour, outline=OUTLINE, width=2)


def _picture(entry: Round) -> Composite:
    return Composite.of(entry.picture or Image.new("RGB", (1, 1), OUTLINE))  # a flagged round has none


def _on_tile(points: NDArray[np.floating], picture: Composite, tile: Image.Image) -> list[Point]:
    centres = (points[:, :2] + 0.5) * tile.size / picture.size - 0.5
    return [tuple(point) for point in centres.clip(-1e4, 1e4).round().tolist()]  # Pillow draws in C ints
