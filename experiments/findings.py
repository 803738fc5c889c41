"""Compute the findings of docs/benchmarks/paper-reproduction.md for study.py."""

from pathlib import Path

import numpy as np
from scipy import stats

import sf3d_jax as sf3d
from sf3d_jax.core.storage import write_file_atomically
from sf3d_jax.workflows.report.selection import select_sweep_conditions
from sf3d_jax.workflows.report.tables import ReportColumn, ReportTable, to_markdown
from sf3d_jax.workflows.results.metrics import define_gate_speed_change

PAPER_FAMILIES = ("l0", "l0t", "l1")
ICE_CONDITION = "mu0.18"
APPROACH_SPEED_CHANGE, ENTRY_SPEED_CHANGE = (
    define_gate_speed_change(gate).restrict_to_lane("closing") for gate in (1, 2)
)


def write_findings(study: sf3d.Comparison, path: Path) -> None:
    low_friction_conditions = [
        name for name, mu in select_sweep_conditions(study, "mu").items() if mu <= 0.12
    ]
    combined_conditions = [
        name for name in study.condition_configs if study.get_component_conditions("idm", name)
    ]
    metrics = {
        "1. Friction loss and the open lane": {
            "Open, dry": lambda controller: study.level(controller, "reference", "passage_open"),
            "Open, mu0.18": lambda controller: study.level(
                controller, ICE_CONDITION, "passage_open"
            ),
            "Passage, mu0.08": lambda controller: study.level(controller, "mu0.08"),
            "Passage, mu0.05": lambda controller: study.level(controller, "mu0.05"),
        },
        "2. TTC and hazard at mu <= 0.12": {
            **{
                f"TTC change, {name}": lambda controller, name=name: study.change(
                    controller, name, "low_ttc_share"
                )
                for name in low_friction_conditions
            },
            "Hazard ratio": lambda controller: (
                study.hazard(controller, low_friction_conditions).ratio
            ),
            "With TTC >= 1.5": lambda controller: (
                study.hazard(controller, low_friction_conditions, clear_ttc_only=True).ratio
            ),
        },
        "3. Grade, and its interaction with friction": {
            "Change, -8%": lambda controller: study.change(controller, "grade-8"),
            "Collided, dry": lambda controller: study.level(controller, "reference", "collided"),
            "Collided, -8%": lambda controller: study.level(controller, "grade-8", "collided"),
            **{
                name: lambda controller, name=name: study.interaction(controller, name)
                for name in combined_conditions
            },
        },
        "4. Speed change in the closing lane, m/s": {
            "20 m before ice": lambda controller: study.level(
                controller, ICE_CONDITION, APPROACH_SPEED_CHANGE
            ),
            "At its edge": lambda controller: study.level(
                controller, ICE_CONDITION, ENTRY_SPEED_CHANGE
            ),
            "20 m before -8%": lambda controller: study.level(
                controller, "grade-8", APPROACH_SPEED_CHANGE
            ),
            "At its start": lambda controller: study.level(
                controller, "grade-8", ENTRY_SPEED_CHANGE
            ),
        },
    }
    controllers = list(
        dict.fromkeys(
            member
            for name in study.controller_groups
            if "+" not in name
            for member in (name, *study.get_members(name).values())
        )
    )
    markdown_sections = [
        format_table(title, controllers, section) for title, section in metrics.items()
    ]

    def build_blind_contrast(condition: str, metric: object = "passage") -> object:
        return lambda controller: study.contrast(
            controller, f"{controller}+blind", condition, metric
        )

    preview_metrics = {
        "Speed 20 m before ice": build_blind_contrast(ICE_CONDITION, APPROACH_SPEED_CHANGE),
        "At its edge": build_blind_contrast(ICE_CONDITION, ENTRY_SPEED_CHANGE),
        "At the start of -8%": build_blind_contrast("grade-8", ENTRY_SPEED_CHANGE),
        "Passage, mu0.35": build_blind_contrast("mu0.35"),
        "Passage, mu0.18": build_blind_contrast(ICE_CONDITION),
    }
    preview_policies = ["l1", *study.get_members("l1").values()]
    markdown_sections.append(
        format_table(
            "4 and 6. With the preview minus without it", preview_policies, preview_metrics
        )
    )

    changes = np.array([study.change(family, ICE_CONDITION).seeds for family in PAPER_FAMILIES])
    speeds = np.array(
        [study.level(family, "reference", "mean_speed").seeds for family in PAPER_FAMILIES]
    )
    rank_correlation = stats.spearmanr(speeds.ravel(), changes.ravel())
    markdown_sections.append(
        f"5. Change at {ICE_CONDITION}: standard deviation "
        f"{np.sqrt(changes.var(axis=1, ddof=1).mean()):.2f} "
        f"among a family's seeds, and {changes.mean(axis=1).std(ddof=1):.2f} among family means. "
        f"Spearman's correlation with mean speed ({speeds.min():.1f} to {speeds.max():.1f} m/s) is "
        f"{rank_correlation.statistic:+.2f}, p = {rank_correlation.pvalue:.2f}.\n"
    )
    write_file_atomically(path, "\n".join(markdown_sections))


def format_table(title: str, controllers: list[str], metrics: dict) -> str:
    columns = [
        ReportColumn("Controller"),
        *(ReportColumn(name, "", ".3f", True) for name in metrics),
    ]
    rows = [
        [name, *(compute_metric(name) for compute_metric in metrics.values())]
        for name in controllers
    ]
    return to_markdown(ReportTable("", "", title, columns, rows))
