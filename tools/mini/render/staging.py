"""For each interaction, a random pose of the figure and the shapes of its object, on the ground y = 0."""

import numpy as np
from numpy.random import Generator

from tools.mini.render.figure import ANKLE_HEIGHT, Figure, neck_of, pose
from tools.mini.render.shapes import Points, Shape, line, polygon, toward, turned

Staging = tuple[Figure, list[Shape]]

_INK, _WHITE = (52, 52, 68), (252, 250, 244)
_BALL_RADIUS = 13.0


def _stride(rng: Generator) -> tuple[Points, Points]:
    """The hip and the two ankles of someone walking."""
    step = rng.uniform(8, 19) * rng.choice([-1, 1])
    ankles = np.array([(step, ANKLE_HEIGHT), (-step, ANKLE_HEIGHT)])
    ankles[ankles[:, 0].argmin(), 1] += rng.uniform(1, 7)  # the trailing heel lifts
    return np.array([0, ANKLE_HEIGHT + np.sqrt(41**2 - step**2)]), ankles


def _ball(centre: Points) -> list[Shape]:
    panel = turned(toward(np.linspace(0, 360, 25)) * (3.5, _BALL_RADIUS - 1.5), -25)
    return [line(centre, 2 * _BALL_RADIUS, (244, 100, 28)), polygon(centre + panel, 1, (255, 232, 170))]


def ride_bicycle(rng: Generator) -> Staging:
    rear, front, crank = np.array([(-30.0, 19), (31, 19), (-3, 18)])
    saddle, stem, grip = (-14, 44), (21, 44), np.array([20, rng.uniform(55, 61)])
    paint = (214, 52, 132)
    wheels = [line(hub, size, color) for hub in (rear, front) for size, color in ((38, _INK), (27, _WHITE))]
    frame = [
        line([saddle, rear, crank, saddle, stem, crank], 3.8, paint),
        line([front, stem, grip], 3.8, paint),
        line([(-21, 45), (-10, 45)], 5, _INK),
    ]
    pedal = 8 * toward(rng.uniform(0, 360))
    ankles = crank + np.array([-2, 3]) + np.stack([pedal, -pedal])
    return pose((-14, 52), rng.uniform(20, 44), [grip, grip + np.array([2, 1])], ankles), wheels + frame


def ride_horse(rng: Generator) -> Staging:
    coat, shade, mane = (166, 100, 54), (116, 66, 40), (70, 42, 36)
    gait = rng.uniform(10, 24) * rng.choice([-1, 1])

    def leg(x: float, swing: float, color: tuple[int, int, int]) -> Shape:
        top = np.array([x, 35])
        knee = top + 17 * toward(-90 + 1.3 * swing)
        return line([top, knee, knee + 16 * toward(-90 + 0.9 * swing - 12)], 8, color)

    poll = np.array([20, 46]) + 26 * toward(rng.uniform(46, 64))
    horse = [
        leg(-25, -gait, shade),
        leg(17, gait, shade),
        line([(-34, 49), (-43, 44), (-43 - rng.uniform(1, 8), 28)], 7.5, mane),
        line([(12, 55), poll + np.array([-5, 4])], 9, mane),
        leg(-25, gait, coat),
        leg(17, -gait, coat),
        line([(-22, 42), (14, 42)], 27, coat),
        line([(19, 45), poll], 15, coat),
        line([poll, poll + 15 * toward(rng.uniform(-45, -25))], 12, coat),
        line([poll, poll + np.array([-1, 11])], 5, coat),
    ]
    hip, lean = np.array([-8, 59]), rng.uniform(-2, 20)
    rein = np.array([rng.uniform(12, 18), rng.uniform(63, 68)])
    other = neck_of(hip, lean) + 27 * toward(rng.uniform(150, 190)) if rng.random() < 0.3 else rein + 2
    stirrup = hip + np.array([rng.uniform(0, 12), -rng.uniform(31, 35)])
    return pose(hip, lean, [other, rein], [stirrup, stirrup + 1]), horse


def kick_ball(rng: Generator) -> Staging:
    hip, lean = np.array([0, rng.uniform(42, 44)]), rng.uniform(-16, 2)
    swing = toward(rng.uniform(-52, -15))
    foot = hip + rng.uniform(37, 41) * swing
    neck = neck_of(hip, lean)
    back, forward = neck + 29 * toward(rng.uniform(195, 230)), neck + 28 * toward(rng.uniform(-25, 15))
    figure = pose(hip, lean, [back, forward], [foot, (rng.uniform(-11, -3), ANKLE_HEIGHT)])
    return figure, _ball(foot + (_BALL_RADIUS + 4) * turned(swing, 45))


def hold_ball(rng: Generator) -> Staging:
    (hip, ankles), lean = _stride(rng), rng.uniform(-4, 8)
    reach = toward(rng.uniform(-25, 20))
    centre = neck_of(hip, lean) + rng.uniform(29, 34) * reach
    wrists = centre + _BALL_RADIUS * np.stack([turned(reach, -130), turned(reach, 130)])
    return pose(hip, lean, wrists, ankles), _ball(centre)


def hold_umbrella(rng: Generator) -> Staging:
    (hip, ankles), lean = _stride(rng), rng.uniform(-2, 8)
    neck, tilt = neck_of(hip, lean), rng.uniform(-22, 4)
    hand = neck + np.array([rng.uniform(20, 26), rng.uniform(-10, -4)])
    arc = toward(np.linspace(0, 180, 17))
    pole, canopy, panel = (
        hand + turned(points, tilt)
        for points in ([(0, -7), (0, 36)], arc * (29, 18) + (0, 35), arc * (9, 18) + (0, 35))
    )
    umbrella = [line(pole, 4, _INK), polygon(canopy, 2, (132, 76, 200)), polygon(panel, 2, (186, 140, 240))]
    return pose(hip, lean, [hand, neck + 31 * toward(rng.uniform(220, 250))], ankles), umbrella


def carry_suitcase(rng: Generator) -> Staging:
    (hip, ankles), lean = _stride(rng), rng.uniform(0, 10)
    neck = neck_of(hip, lean)
    hand = neck + 34 * toward(rng.uniform(222, 238))
    tilt = rng.uniform(-14, 4)
    handle, case, strap = (
        hand + turned(points, tilt)
        for points in (
            [(0, 0), (0, -8)],
            [(-14, -9), (14, -9), (14, -26), (-14, -26)],
            [(-14, -17), (14, -17)],
        )
    )
    suitcase = [line(handle, 6, _INK), polygon(case, 7, (56, 140, 60)), line(strap, 5, (250, 226, 140))]
    return pose(hip, lean, [hand, neck + 27 * toward(rng.uniform(-60, -20))], ankles), suitcase
