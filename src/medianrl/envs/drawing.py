"""Pictures of compiled environments' states."""

import math
from typing import TYPE_CHECKING, Any

from medianrl.core.arrays import Floats
from medianrl.core.errors import InputError, cause

if TYPE_CHECKING:
    from PIL.Image import Image

    from medianrl.envs.stepping import InNumPy

SIZE = (480, 320)
_INK, _PALE, _ACCENT = "#222222", "#bbbbbb", "#0072B2"
_MOST_BARS = 20


def picture_of(stepper: InNumPy, states: Floats) -> Image:
    """A picture of the first episode in `states[row, episode]`."""
    from PIL import Image, ImageDraw  # only here, since every run imports this module

    env, image = stepper.env, Image.new("RGB", SIZE, "white")
    canvas = ImageDraw.Draw(image)
    if env.draw:
        try:
            env.draw(canvas, tuple(states[:, 0].tolist()), stepper.constants)
        except Exception as error:
            raise InputError(f"env: draw(canvas, state, constants) fails: {cause(error)}") from error
    elif env.states:
        _draw_grid(canvas, stepper.observe(states)[0, 0], env.states)
    else:
        _draw_bars(canvas, stepper.observe(states)[:_MOST_BARS, 0])
    return image


def draw_cart(canvas: Any, x: float, lean: float, pole_length: float, track_limit: float) -> None:
    """A cart with its pole. `lean` is the pole's angle from upright, towards the right."""
    metre, ground = SIZE[0] / (2 * track_limit + 1), SIZE[1] / 2 + 20
    centre, half_track = SIZE[0] / 2 + x * metre, track_limit * metre
    canvas.line([SIZE[0] / 2 - half_track, ground, SIZE[0] / 2 + half_track, ground], _PALE, 3)
    canvas.rectangle([centre - 22, ground - 11, centre + 22, ground + 11], _INK)
    tip = centre + pole_length * metre * math.sin(lean), ground - pole_length * metre * math.cos(lean)
    canvas.line([(centre, ground), tip], _ACCENT, 7)


def draw_links(canvas: Any, angles: list[float]) -> None:
    """A chain of links from the middle. Each angle is anticlockwise from straight down."""
    x, y, length = SIZE[0] / 2, SIZE[1] / 2, 0.45 * SIZE[1] / len(angles)
    for angle in angles:
        canvas.line([(x, y), end := (x + length * math.sin(angle), y + length * math.cos(angle))], _ACCENT, 9)
        canvas.ellipse([x - 6, y - 6, x + 6, y + 6], _INK)
        x, y = end


def draw_valley(canvas: Any, position: float, goal: float, left: float, right: float) -> None:
    def point(place: float) -> tuple[float, float]:
        return SIZE[0] * (place - left) / (right - left), SIZE[1] * (0.55 - 0.35 * math.sin(3 * place))

    canvas.line([point(left + (right - left) * index / 60) for index in range(61)], _PALE, 3)
    (x, y), (goal_x, goal_y) = point(position), point(goal)
    canvas.line([goal_x, goal_y, goal_x, goal_y - 40], _INK, 3)
    canvas.ellipse([x - 11, y - 22, x + 11, y], _ACCENT)


def draw_states(canvas: Any, state: tuple[float, ...], tables: Any) -> None:
    _draw_grid(canvas, state[0], len(tables.start))


def _draw_grid(canvas: Any, present: float, count: int) -> None:
    """The states in reading order, with the present one filled. Too many to tell apart make one block."""
    columns = math.ceil(math.sqrt(1.5 * count)) if count > 8 else count
    rows = math.ceil(count / columns)
    cell = min(SIZE[0] / columns, SIZE[1] / rows)
    left, top = (SIZE[0] - columns * cell) / 2, (SIZE[1] - rows * cell) / 2

    def dot(index: float, colour: str) -> None:
        x, y, radius = left + (index % columns + 0.5) * cell, top + (index // columns + 0.5) * cell, max(0.4 * cell, 3)
        canvas.ellipse([x - radius, y - radius, x + radius, y + radius], colour)

    if cell < 8:
        canvas.rectangle([left, top, SIZE[0] - left, SIZE[1] - top], _PALE)
    else:
        for index in range(count):
            dot(index, _PALE)
    dot(present, _ACCENT)


def _draw_bars(canvas: Any, values: Floats) -> None:
    """A bar and a number for each value. The scale is squashed, so that any value fits: 1 fills half of a side."""
    pitch, zero, side = min(SIZE[1] / len(values), 48), 0.6 * SIZE[0], 0.38 * SIZE[0]
    top = (SIZE[1] - pitch * len(values)) / 2
    for index, value in enumerate(values):
        y, end = top + (index + 0.5) * pitch, zero + side * (value / (1 + abs(value)) if math.isfinite(value) else 0)
        canvas.rectangle([min(zero, end), y - pitch / 3, max(zero, end), y + pitch / 3], _ACCENT)
        canvas.text((10, y - 6), f"[{index}]  {value:.3g}", _INK)
    canvas.line([zero, top, zero, SIZE[1] - top], _PALE)
