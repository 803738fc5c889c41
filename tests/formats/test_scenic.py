"""Tests for sampling scenes from Scenic programs."""

import random
import sys

import numpy as np
import pytest

import sf3d_jax as sf3d
from sf3d_jax.formats.scenic import sample_scenic
from sf3d_jax.tasks.config.evaluation import load_config
from sf3d_jax.tasks.registry import sample_scene_file

LANE = '<lane id="{}" type="driving"><link/><width sOffset="0" a="4" b="0" c="0" d="0"/></lane>'
ROAD = f"""<OpenDRIVE><header revMajor="1" revMinor="4"/><road id="1" length="200" junction="-1">
<link/><planView><geometry s="0" x="0" y="0" hdg="0" length="200"><line/></geometry></planView>
<lanes><laneSection s="0"><left>{LANE.format(1)}</left><center><lane id="0" type="none"/></center>
<right>{LANE.format(-1)}</right></laneSection></lanes></road></OpenDRIVE>"""
PROGRAM = """param map = localPath('road.xodr')
model scenic.domains.driving.model
parked = new Car at (Range(50, 90), -2)
ego = new Car at (20, -2), with speed 8, with behavior FollowLaneBehavior()
new Pedestrian at (40, -6), facing 0 deg, with speed 1.5, with regionContainedIn None
require parked.position.x > 70
"""


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (directory := tmp_path / "programs").mkdir()
    (directory / "road.xodr").write_text(ROAD)
    (directory / "stop.scenic").write_text(PROGRAM)
    return directory / "stop.scenic"


def test_scenes_are_indexed_by_seed_and_the_config_refers_to_the_saved_archives(program):
    pytest.importorskip("scenic")
    initial_random_state = random.getstate()
    config = load_config(scene=program, seed=7, worlds=3)
    assert config.scene.file == str(program)  # loading the config does not execute the program
    config = sample_scene_file(config)
    saved_sources = list(sf3d.read_sources(config.scene.file))
    assert random.getstate() == initial_random_state
    assert sorted(path.name for path in program.parent.iterdir()) == ["road.xodr", "stop.scenic"]

    parked_x = [source.tracks[1].position[0, 0] for source in saved_sources]
    assert min(parked_x) > 70 and len(set(parked_x)) == 3
    [source] = sample_scenic(program, [8])
    ego, parked_car, pedestrian = source.tracks
    assert parked_car.position[0, 0] == parked_x[8 % 3]
    assert (ego.ego, ego.motion, parked_car.motion) == (True, "planned", "standing")
    np.testing.assert_allclose([ego.heading, ego.speed], [[0], [8]], atol=1e-9)
    np.testing.assert_allclose(pedestrian.position[:, :2], [[40, -6], [40, 39]])
    assert source.ignored == ("the behaviours of vehicles, which the controller drives",)
    program.write_text(PROGRAM + "require always ego.speed > 1")
    assert "requirements over time" in sample_scenic(program, [8])[0].ignored


@pytest.mark.parametrize(
    ("line", "message"),
    [("x = 1 / 0", "line 7: ZeroDivisionError"), ("new Car at at", "line 7: ScenicParseError")],
)
def test_program_error_includes_the_line_number(program, line, message):
    pytest.importorskip("scenic")
    program.write_text(PROGRAM + line)
    with pytest.raises(sf3d.InputError, match=message):
        sample_scenic(program, [0])


def test_reading_never_executes_a_program(program, tmp_path):
    program.write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    [summary] = sf3d.inspect_scene(program.parent).scenes
    assert "1 other file in the directory (stop.scenic)" in summary.ignored
    with pytest.raises(sf3d.InputError, match="is a Scenic program"):
        next(sf3d.read_sources(program))
    assert not (tmp_path / "executed").exists()


def test_missing_extra_error_includes_the_install_command(program, monkeypatch):
    monkeypatch.setitem(sys.modules, "scenic", None)
    with pytest.raises(sf3d.InputError, match=r'pip install "sf3d-jax\[scenic\]"'):
        sf3d.inspect_scene(program)
