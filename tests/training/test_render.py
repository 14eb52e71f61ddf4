import io
import json
import sys
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from PIL import Image, ImageSequence

import medianrl
from medianrl.envs.cartpole import CARTPOLE
from medianrl.envs.drawing import picture_of
from medianrl.envs.stepping import InNumPy
from medianrl.envs.swingup import SWINGUP
from medianrl.training.render import MOST_FRAMES, GifRecorder

TINY = {"rounds": 1, "agents": 1, "episodes": 2, "workers": 1}


def read_gif(file):
    """Each frame's pixels, and its milliseconds."""
    with Image.open(file) as gif:
        frames = [(np.array(frame.convert("RGB")), frame.info["duration"]) for frame in ImageSequence.Iterator(gif)]
    return np.array([pixels for pixels, _ in frames]), [duration for _, duration in frames]


def dot_at(place, width):
    pixels = np.zeros((2, width, 3), np.uint8)
    pixels[:, place] = 255
    return pixels


class Walk(gymnasium.Env):
    """A dot that moves one pixel a step."""

    observation_space, action_space = gymnasium.spaces.Box(0, 9, (1,)), gymnasium.spaces.Discrete(2)
    metadata = {"render_fps": 10}  # noqa: RUF012
    open_count = 0

    def __init__(self, render_mode=None, steps=4, fault=None):
        self.render_mode, self.steps, self.fault = render_mode, steps, fault
        Walk.open_count += 1

    def reset(self, seed=None, options=None):
        self.place = 0
        return np.float32([0]), {}

    def step(self, action):
        self.place += 1
        return np.float32([self.place]), np.nan if self.fault == "nan" else 1.0, self.place == self.steps, False, {}

    def render(self):
        if self.fault == "screen":
            raise RuntimeError("no screen")
        return None if self.fault == "blank" else dot_at(self.place, 9)

    def close(self):
        Walk.open_count -= 1


@pytest.mark.parametrize("env", [Walk, lambda steps: Walk("rgb_array", steps)])
def test_every_state_of_the_chosen_agent_is_shown(tmp_path, env):
    run = medianrl.train(env=env, agent_env_args=[{"steps": 2}, {"steps": 4}], **TINY | {"agents": 2})
    assert run.render(tmp_path / "a.gif", agent=1) == 4
    frames, durations = read_gif(tmp_path / "a.gif")
    assert frames[:, 0, :, 0].argmax(axis=1).tolist() == [0, 1, 2, 3, 4]
    assert durations == [100, 100, 100, 100, 500]
    assert Walk.open_count == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "error", "message"),
    [
        (lambda: Walk(), medianrl.InputError, "must take render_mode"),
        (
            lambda **given: Walk(fault="screen", **given),
            medianrl.InputError,
            "cannot be rendered: RuntimeError: no scr",
        ),
        (lambda **given: Walk(fault="blank", **given), medianrl.InputError, "render must return uint8"),
        (lambda **given: Walk(fault="nan", **given), medianrl.AgentFailure, "NaN"),
        (lambda: gymnasium.vector.SyncVectorEnv([Walk]), medianrl.InputError, "vector environment"),
    ],
)
def test_failures_are_clear_and_close_the_environment(tmp_path, env, error, message):
    medianrl.train(env=Walk, out=tmp_path / "run", **TINY)
    with pytest.raises(error, match=message):
        medianrl.load_run(tmp_path / "run", env=env).render(tmp_path / "a.gif")
    assert (Walk.open_count, (tmp_path / "a.gif").exists()) == (0, False)


def test_a_registered_environment_needs_pygame(tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    run = medianrl.train(env="gymnasium:Pendulum-v1", horizon=5, **TINY)
    assert run.render(tmp_path / "a.gif", seed=3) == pytest.approx(run.evaluate(1, seed=3)[0])
    assert read_gif(tmp_path / "a.gif")[0].shape == (6, 480, 480, 3)
    monkeypatch.setitem(sys.modules, "pygame", None)
    with pytest.raises(medianrl.InputError, match="pygame is not installed"):
        run.render(tmp_path / "b.gif")


@pytest.mark.slow
@pytest.mark.parametrize(("env", "step_ms"), [("CartPole-v1", 20), ("chain", 250)])
def test_the_command_plays_the_episode_that_evaluate_would(cli, tmp_path, env, step_ms):
    run = medianrl.train(env=env, out="run", **TINY)
    earned = json.loads(cli("render", "run", "--json")[1])["return"]
    assert earned == pytest.approx(run.evaluate(1)[0])
    assert sum(read_gif("run/episode.gif")[1]) == 500 + step_ms * (20 if env == "chain" else earned)
    before = (tmp_path / "run/episode.gif").read_bytes()
    status, _, errors = cli("render", "run", "--seed", 1)
    assert (status, "exists already" in errors, (tmp_path / "run/episode.gif").read_bytes()) == (2, True, before)
    assert cli("render", "run", "--gif", "b.gif", "--horizon", 2, "--fps", 1, "--greedy")[0] == 0
    assert sum(read_gif("b.gif")[1]) == 2500


def centre_of(image, colour):
    return np.argwhere((np.array(image) == colour).all(axis=-1)).mean(axis=0)


@pytest.mark.parametrize(("env", "angle", "above"), [(CARTPOLE, 0, True), (SWINGUP, 0, True), (SWINGUP, np.pi, False)])
def test_a_pole_lags_behind_a_cart_that_is_pushed_right(env, angle, above):
    stepper, state = InNumPy(env, env.constants), np.array([[0.0], [0], [angle], [0]])
    for time in range(12):
        state = stepper.step(state, np.ones((1, 1)), np.ones((2, 1), np.uint32), time)[:-2]
    image = picture_of(stepper, state)
    cart, pole = centre_of(image, (0x22, 0x22, 0x22)), centre_of(image, (0, 0x72, 0xB2))
    assert (cart[1] > image.width / 2 + 3, pole[1] < cart[1] - 3, pole[0] < cart[0]) == (True, True, above)


def test_without_draw_the_observation_is_shown():
    stepper = InNumPy(replace(CARTPOLE, draw=None), CARTPOLE.constants)
    places = [centre_of(picture_of(stepper, np.array([[x], [0], [0], [0]])), (0, 0x72, 0xB2)) for x in (-1e9, -1, 1)]
    assert places[0][1] < places[1][1] < places[2][1]


@pytest.mark.parametrize(
    ("steps", "fps", "seconds"), [(1, 50, 0.02), (200, 30, 200 / 30), (470, 500, 0.94), (100_001, 50, 60)]
)
def test_a_gif_is_bounded_and_keeps_time(steps, fps, seconds):
    recorder, drawn = GifRecorder(fps), []
    for time in range(steps + 1):
        recorder.add(lambda time=time: drawn.append(time) or Image.fromarray(dot_at(time * 479 // steps, 480)))
        assert len(recorder._frames) < MOST_FRAMES
    frames, durations = read_gif(io.BytesIO(recorder.encode()))
    assert len(drawn) < 6 * MOST_FRAMES
    assert (len(frames) <= MOST_FRAMES, min(durations) >= 20, frames[-1, 0, -1, 0] > 0) == (True, True, True)
    np.testing.assert_allclose(
        np.cumsum(durations)[:-1], frames[1:, 0, :, 0].argmax(1) / 479 * seconds * 1000, 0, 20 + 3 * seconds
    )
