"""Validation of mining inputs and their conversion to clips."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sf3d_jax.control.registry import is_user_controller
from sf3d_jax.core.config.base import expand_path, suggest_name
from sf3d_jax.core.hashing import compute_tree_digest
from sf3d_jax.errors import InputError
from sf3d_jax.formats.diagnostics import prefix_input_errors
from sf3d_jax.formats.loader import read_sources
from sf3d_jax.formats.source import Source
from sf3d_jax.formats.validation import check_source
from sf3d_jax.sim.controller import Controller
from sf3d_jax.workflows.mine.rollout_conversion import resimulate_result_clips
from sf3d_jax.workflows.mine.track_table import Clip
from sf3d_jax.workflows.replay.world_resimulation import select_controller
from sf3d_jax.workflows.results.results import VEHICLES_FILE, Results, load_results
from sf3d_jax.workflows.run.directory_format import MANIFEST_FILE

MiningInput = str | Path | Source | Clip | Results


@dataclass(frozen=True)
class WorldSelection:
    """The worlds of a result directory to resimulate."""

    controller: str | Mapping[str, Controller] | None
    among: str | None
    conditions: Sequence[str] | None
    world_count: int | None


class MiningSource:
    """A mining input, validated without loading its scenes."""

    def __init__(self, source: MiningInput, selection: WorldSelection) -> None:
        if not isinstance(source, MiningInput):
            type_name = type(source).__name__
            raise InputError(f"a source must be a path, Results, Source or Clip, not {type_name}")
        if isinstance(source, str | Path):
            source = expand_path(source)
            with prefix_input_errors(source):
                self.fingerprint = _compute_fingerprint(source)
            if (source / MANIFEST_FILE).is_file() and (source / VEHICLES_FILE).is_file():
                source = load_results(source)
        if isinstance(source, Source):
            with prefix_input_errors(source.name):
                source = Clip(check_source(source))
        self.source = source
        self.selection = selection
        self.scene_count = 1
        if isinstance(source, Clip):
            motion = [(track.time, track.position) for track in source.source.tracks]
            self.fingerprint = compute_tree_digest(source.display_name, motion)
        if isinstance(source, Results):
            config = source.config
            self.fingerprint = compute_tree_digest(str(source.manifest["digests"]))
            for name in config.controllers:
                if not selection.controller and is_user_controller(name):
                    raise InputError(f"controller: pass --controller to run the user code {name!r}")
            self._controllers = [
                select_controller(config, controller, selection.among)
                for controller in (
                    [selection.controller] if selection.controller else config.controllers
                )
            ]
            self._conditions = list(dict.fromkeys(selection.conditions or config.condition_configs))
            for name in set(self._conditions) - set(config.condition_configs):
                hint = suggest_name(name, config.condition_configs, "available conditions: {}")
                raise InputError(f"conditions: unknown condition {name!r}; {hint}")
            self._world_count = min(selection.world_count or config.worlds, config.worlds)
            self.scene_count = len(self._controllers) * len(self._conditions) * self._world_count

    def iterate_clips(self) -> Iterator[Clip]:
        if isinstance(self.source, Clip):
            yield self.source
        elif isinstance(self.source, Results):
            for controllers in self._controllers:
                yield from resimulate_result_clips(
                    self.source, controllers, self._conditions, self._world_count
                )
        else:
            yield from (Clip(source, str(self.source)) for source in read_sources(self.source))


def _compute_fingerprint(path: Path) -> str:
    """Return a digest of the paths, sizes and modification times of the files at `path`."""
    try:
        files = (
            sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
        )
        stats = [
            (str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files
        ]
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None
    return compute_tree_digest(str(stats))
