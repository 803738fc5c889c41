"""Tire models, formats, controllers and templates that are defined outside the package."""

import json
import sys
from collections import ChainMap
from dataclasses import replace

import numpy as np
import pytest

import sf3d_jax as sf3d
from sf3d_jax.cli.options import build_vehicle_overrides
from sf3d_jax.control.registry import is_builtin_controller, load_controller
from sf3d_jax.formats.source import Lane, Source
from sf3d_jax.sim.controller import get_sensor
from sf3d_jax.tasks.config.vehicle import VehicleSettings
from sf3d_jax.tasks.scenarios.registry import resolve_family
from sf3d_jax.workflows.evaluate.evaluator import PairedEvaluator


class WornTire(sf3d.LinearTire):
    wear: float = 0.1


class CustomIDM(sf3d.IDM):
    pass


@pytest.fixture(autouse=True)
def isolate_registries(monkeypatch):
    for registry in (sf3d.TIRES, sf3d.FILE_FORMATS, sf3d.CONTROLLERS, sf3d.TEMPLATES):
        monkeypatch.setattr(registry, "_entries", ChainMap({}, registry.builtins))


def test_a_registered_tire_round_trips_through_a_vehicle_config():
    with pytest.raises(sf3d.InputError, match=r"TIRES\.register"):
        VehicleSettings.parse(sf3d.Vehicle(tire=WornTire()))
    sf3d.TIRES.register("worn", WornTire)
    settings = VehicleSettings.parse({"preset": "truck", "tire": {"model": "Worn", "wear": 0.4}})
    expected = WornTire(260_000.0, 160_000.0, 0.8, wear=0.4)
    assert settings.build_vehicle().tire == expected
    for stored_vehicle in (
        settings.model_dump(),
        settings.to_resolved_dict(),
        settings.build_vehicle(),
    ):
        assert VehicleSettings.parse(stored_vehicle).build_vehicle().tire == expected


def test_an_edit_of_a_tire_model_changes_the_run_digest(monkeypatch):
    sf3d.TIRES.register("worn", WornTire)
    settings = {"conditions": "mu0.5", "worlds": 1, "traffic": {"vehicles": 2}}
    assert PairedEvaluator.from_settings(None, settings).digest_task() == {}
    evaluator = PairedEvaluator.from_settings(None, settings | {"vehicle": {"tire": "worn"}})
    digest = evaluator.digest_task()
    assert evaluator.digest_task() == digest
    monkeypatch.setattr(WornTire, "grip", lambda self, load, nominal_load, mu: 0.5 * mu * load)
    assert evaluator.digest_task() != digest


def test_a_tire_is_imported_by_a_flag_and_never_by_a_config(tmp_path, monkeypatch):
    (tmp_path / "custom_tires.py").write_text(
        "import sf3d_jax\nclass Slick(sf3d_jax.LinearTire): pass"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(sf3d.InputError, match="a config cannot import one"):
        VehicleSettings.parse({"tire": "custom_tires:Slick"}).build_vehicle()
    assert "custom_tires" not in sys.modules
    settings = VehicleSettings.parse(build_vehicle_overrides(None, "custom_tires:Slick"))
    assert type(settings.build_vehicle().tire) is sys.modules.pop("custom_tires").Slick


def test_a_registered_format_takes_precedence_in_read_sources(tmp_path):
    def read_borders(file):
        left, right = np.array(json.loads(file.path.read_text())["borders"], float)
        lane = Lane("lane", left=left, right=right, friction=np.ones(2), speed_limit=np.ones(2))
        return Source(file.path.stem, "borders", lanes=(lane,))

    borders = [[[0, 2, 0], [50, 2, 0]], [[0, -2, 0], [50, -2, 0]]]
    (tmp_path / "road.json").write_text(json.dumps({"borders": borders}))
    with pytest.raises(sf3d.InputError, match="no file in a supported format"):
        list(sf3d.read_sources(tmp_path))
    file_format = sf3d.FileFormat(lambda file: b'"borders"' in file.head, read_borders)
    sf3d.FILE_FORMATS.register("borders", file_format)
    (source,) = sf3d.read_sources(tmp_path)
    assert source.lanes[0].centerline.tolist() == [[0, 0, 0], [50, 0, 0]]


def test_a_registered_controller_loads_by_name_and_is_not_built_in():
    sf3d.CONTROLLERS.register("custom", CustomIDM)
    controller = load_controller("Custom")
    assert type(controller) is CustomIDM
    assert not is_builtin_controller(controller)


def test_a_registered_template_is_found_by_name():
    template = replace(sf3d.TEMPLATES["following"], name="slow_lead")
    sf3d.TEMPLATES.register(template.name, template)
    assert resolve_family("slow-lead") is template


def test_an_optional_member_may_be_delegated_through_getattr():
    class Wrapper:
        def __getattr__(self, name):
            return getattr(sf3d.GripIDM(), name)

    assert isinstance(get_sensor(Wrapper()), sf3d.Sensor)
