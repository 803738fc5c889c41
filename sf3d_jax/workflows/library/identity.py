"""Scenario fingerprints and run provenance, which identify duplicate scenarios and results."""

import hashlib
import json
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sf3d_jax.workflows.library import schema
from sf3d_jax.workflows.library.database import Database, DatabaseRow

PROVENANCE_COMPONENTS = ("controller", "sf3d-jax", "jaxlib", "processor", "template")
SAME_RUN_SQL = (
    "controller = $controller AND controller_version = $version AND simulator = $simulator"
)


@dataclass(frozen=True)
class RunProvenance:
    """The template, controller and simulator that produced a table of results."""

    template: str
    template_version: str
    map_name: str
    tags: tuple[str, ...]
    is_user_code: bool
    settings_json: str  # the `SweepConfig` as JSON
    world_json: str  # all simulation inputs except the parameter values and the seed
    controller: str
    controller_version: str
    simulator: str  # versions of `PROVENANCE_COMPONENTS[1:]`, joined by "; "

    @property
    def run_key(self) -> dict[str, str]:
        version = self.controller_version
        return {"controller": self.controller, "version": version, "simulator": self.simulator}

    def list_changes_since(self, result: DatabaseRow) -> list[str]:
        """Return the components that differ from a stored `result` of the same controller."""
        current_versions = [self.controller_version, *self.simulator.split("; ")]
        stored_versions = [result["controller_version"], *str(result["simulator"]).split("; ")]
        components = zip(
            PROVENANCE_COMPONENTS, zip_longest(current_versions, stored_versions), strict=False
        )
        return [
            name for name, (new_version, old_version) in components if new_version != old_version
        ]


def compute_scenario_fingerprints(provenance: RunProvenance, scenarios: pa.Table) -> pa.Array:
    """Return a machine-independent 128-bit hash of each row's `seed` and `parameters`."""
    parameters = scenarios["parameters"].combine_chunks()
    parameter_names = sorted(field.name for field in parameters.type)
    columns = [scenarios["seed"]]
    columns += map(parameters.field, parameter_names)

    def encode_column(column: pa.Array) -> np.ndarray:
        if schema.get_column_kind("parameters", column.type) != "text":
            return (np.asarray(column, "<f8") + 0.0).view("<u8")  # adding 0 turns -0 into 0
        encoded_column = pc.dictionary_encode(column)
        unique_strings = encoded_column.dictionary.to_pylist()
        digests = (hashlib.sha256(text.encode()).digest()[:8] for text in unique_strings)
        return np.frombuffer(b"".join(digests), "<u8")[np.asarray(encoded_column.indices)]

    prefix_digest = hashlib.sha256(
        json.dumps([provenance.world_json, parameter_names]).encode()
    ).digest()
    rows = np.stack([encode_column(column) for column in columns], 1)
    return pa.array(
        [hashlib.sha256(prefix_digest + row.tobytes()).hexdigest()[:32] for row in rows]
    )


def find_completed_ids(
    database: Database, provenance: RunProvenance, fingerprints: pa.Array
) -> np.ndarray:
    """Return the scenario id of each fingerprint that has a result with `provenance`, or 0."""
    ids = np.zeros(len(fingerprints), int)
    with database.register_table(
        "requested", pa.table({"digest": fingerprints, "row_index": np.arange(len(ids))})
    ):
        matches = database.fetch_table(
            f"""SELECT row_index, id FROM requested JOIN results ON fingerprint = digest::UUID
                WHERE {SAME_RUN_SQL}""",
            **provenance.run_key,
        )
    ids[matches["row_index"].to_numpy()] = matches["id"].to_numpy()
    return ids
