"""Sampling of initial scenes from a Scenic 3 program, which executes the program as Python code.

No file reader samples a program. Sampled scenes are saved as archives and results refer to the
archives, so loading stored data never executes a program.
"""

import hashlib
import os
import random
import tempfile
import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from sf3d_jax.core.config.base import MAX_SEED, expand_path
from sf3d_jax.core.storage import compute_file_digest, translate_write_errors
from sf3d_jax.errors import InputError, require_extra
from sf3d_jax.formats.diagnostics import prefix_input_errors
from sf3d_jax.formats.opendrive import read_opendrive
from sf3d_jax.formats.scene_archive import save_source
from sf3d_jax.formats.source import Source, Track, TrackKind
from sf3d_jax.formats.validation import check_source
from sf3d_jax.formats.xml import read_xml

MAX_SCENES = 512
MAX_SAMPLING_ATTEMPTS = 2000  # rejection sampling iterations per scene
EXTRAPOLATION_SECONDS = 30.0  # duration of the constant-velocity track of a non-vehicle object
KIND_BY_CLASS_NAME: dict[str, TrackKind] = {
    "Pedestrian": "pedestrian",
    "Bicycle": "cyclist",
    "Vehicle": "vehicle",
}
# This module's `Source.ignored` entries are part of the cache directory's content digest.
DYNAMIC_FEATURE_LABELS = {
    "monitors": "monitors",
    "terminationConditions": "termination conditions",
    "terminateSimulationConditions": "termination conditions",
}


def is_scenic(path: str | Path) -> bool:
    return expand_path(path).suffix == ".scenic" and not expand_path(path).is_dir()


def sample_scenic(
    program: str | Path, seeds: Iterable[int], parameters: Mapping[str, Any] | None = None
) -> list[Source]:
    """Execute a Scenic program in 2D mode and sample one initial scene per seed.

    The program is Python code and runs with the caller's permissions.

    Args:
        program: Path of a `.scenic` file whose `param map` is an OpenDRIVE file.
        seeds: The random seed of each scene.
        parameters: Overrides for the program's global parameters.

    Returns:
        One validated `Source` per seed, in the order of `seeds`.

    Raises:
        InputError: If the `scenic` extra is not installed, the program or its map is missing or
            invalid, a seed is out of range, or sampling fails.
    """
    path = expand_path(program)
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    with require_extra("scenic", path), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "unable to install sys.excepthook")
        import scenic
        from scenic.domains.driving.roads import Network

    load_network = Network.fromFile

    def load_without_cache(path: Any, *_: Any, **options: Any) -> Any:
        """Disable Scenic's cache, which writes and loads a pickle file next to the map."""
        map_path = Path(path).with_suffix(".xodr")
        try:
            return load_network(map_path, **options | {"useCache": False, "writeCache": False})
        except Exception as error:
            raise InputError(f"Scenic cannot read the map {map_path}: {error}") from error

    with mock.patch.object(Network, "fromFile", load_without_cache), _enter_program(path, 0):
        scenario = scenic.scenarioFromFile(str(path), dict(parameters or {}), mode2D=True)
    read_map = cache(lambda map_path: read_opendrive(read_xml(map_path), map_path.stem))
    sources = []
    for seed in seeds:
        if not 0 <= seed <= MAX_SEED:
            raise InputError(f"seed: must be between 0 and {MAX_SEED}, got {seed}")
        with _enter_program(path, seed):
            scene, _ = scenario.generate(maxIterations=MAX_SAMPLING_ATTEMPTS)
        with prefix_input_errors(path):
            map_path = Path(str(scene.params.get("map", "")) or "none").with_suffix(".xodr")
            if not map_path.is_file():
                raise InputError(f"requires an OpenDRIVE file as `param map`, got {map_path}")
            source = _build_source(scene, read_map(map_path), f"{path.stem}-{seed}")
            sources.append(check_source(source))
    return sources


def sample_to_cache_directory(program: str | Path, seeds: range) -> Path:
    """Sample `program`, save the scenes in a content-addressed cache directory and return its path.

    The scene of `seed` has the index `seed % len(seeds)`, which the world with that seed selects.
    """
    if len(seeds) > MAX_SCENES:
        raise InputError(
            f"worlds: a Scenic program supports at most {MAX_SCENES} per run, got {len(seeds)}"
        )
    sources = sample_scenic(program, sorted(seeds, key=lambda seed: seed % len(seeds)))
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache_root = user_cache / "sf3d-jax" / "scenic"
    with translate_write_errors(cache_root):
        cache_root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_root) as temporary_directory:
            files = [Path(temporary_directory, f"{index:03}.npz") for index in range(len(sources))]
            for source, file in zip(sources, files, strict=True):
                save_source(source, file)
            digest = hashlib.sha256("".join(map(compute_file_digest, files)).encode()).hexdigest()
            directory = cache_root / f"{expand_path(program).stem}-{digest[:16]}"
            directory.mkdir(exist_ok=True)
            for file in files:
                file.replace(directory / file.name)
    return directory


@contextmanager
def _enter_program(path: Path, seed: int) -> Iterator[None]:
    """Seed the global generators that Scenic uses, and restore their states on exit.

    Exceptions become an `InputError` with the line number in the program `path`.
    """
    python_state = random.getstate()
    numpy_state = np.random.get_state()  # noqa: NPY002
    random.seed(int(seed))
    np.random.seed(seed)  # noqa: NPY002
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == str(path.resolve())]
        line_number = getattr(error, "lineno", None) or (line_numbers and line_numbers[-1])
        reason = str(getattr(error, "msg", error)).strip().partition("\n")[0]
        location = f"{path}, line {line_number}" if line_number else path
        raise InputError(f"{location}: {type(error).__name__}: {reason}") from error
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def _build_source(scene: Any, map_source: Source, name: str) -> Source:
    ignored_labels = {label for key, label in DYNAMIC_FEATURE_LABELS.items() if getattr(scene, key)}
    requirements = scene.temporalRequirements
    if any(requirement.proposition.has_temporal_operator for requirement in requirements):
        ignored_labels.add("requirements over time")
    if scene.dynamicScenario._compose is not None:
        ignored_labels.add("the compose block")
    tracks = [
        _build_track(actor, index, actor is scene.egoObject, ignored_labels)
        for index, actor in enumerate(scene.objects)
    ]
    return replace(
        map_source,
        name=name,
        format=f"Scenic on {map_source.format}",
        tracks=tuple(sorted(tracks, key=lambda track: not track.ego)),
        ignored=(*sorted(ignored_labels), *map_source.ignored),
    )


def _build_track(actor: Any, index: int, is_ego: bool, ignored_labels: set[str]) -> Track:
    """Convert the Scenic object `actor` to a track, and add its behavior to `ignored_labels`.

    A vehicle or cyclist is planned (controller-driven) if it is the ego, has a behavior or is
    moving. All other objects have constant velocity.
    """
    class_names = [base.__name__ for base in type(actor).__mro__]
    kind: TrackKind = next(
        (KIND_BY_CLASS_NAME[name] for name in class_names if name in KIND_BY_CLASS_NAME), "other"
    )
    heading = actor.heading + np.pi / 2  # Scenic measures headings from north
    velocity = np.array([actor.velocity.x, actor.velocity.y, 0.0])
    speed = velocity[:2] @ [np.cos(heading), np.sin(heading)]
    position = np.array([[actor.position.x, actor.position.y, np.nan]])
    size = float(actor.length), float(actor.width), np.nan  # heights are undefined in 2D mode
    state = np.zeros(1), position, np.array([heading]), np.array([speed])
    track = Track("ego" if is_ego else f"{class_names[0]} {index}", kind, *size, *state, "standing")

    # The text of these entries is fixed, because it is part of the cache directory's digest.
    has_behavior = actor.behavior is not None
    if kind in ("vehicle", "cyclist") and (is_ego or has_behavior or velocity.any()):
        if has_behavior:
            ignored_labels.add("the behaviours of vehicles, which the controller drives")
        return replace(track, motion="planned", ego=is_ego)
    if has_behavior:
        ignored_labels.add("the behaviours of others, which keep their velocity")
    if not velocity.any():
        return track
    return replace(
        track,
        time=np.array([0.0, EXTRAPOLATION_SECONDS]),
        position=position + np.outer([0.0, EXTRAPOLATION_SECONDS], velocity),
        heading=np.full(2, heading),
        speed=np.full(2, speed),
        motion="recorded",
    )
