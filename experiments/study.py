"""Run the study of docs/benchmarks/paper-reproduction.md. Repeat the command to resume.

    python experiments/study.py            # every part, into results/study
    python experiments/study.py --quick    # few worlds, seeds and conditions, into results/quick
    python experiments/study.py curve      # one part

Each part is a directory with one result directory per family, and their joint report.
"""

import argparse
import json
import sys
import time
from pathlib import Path

from findings import write_findings

import sf3d_jax as sf3d
from sf3d_jax.core.storage import write_file_atomically

PAPER_FAMILIES = ["l0", "l0t", "l1"]
LEARNED_FAMILIES = ["l0", "l0c", "l0t", "l1"]
CLASSICAL_FAMILIES = ["idm", "idm-grip", "pdm"]
FRICTION_CONDITIONS = ["mu0.35", "mu0.18", "mu0.08", "mu0.05"]
HEADLINE_CONDITIONS = [*FRICTION_CONDITIONS, "grade+4", "grade-8"]
QUICK_CONDITIONS = [*HEADLINE_CONDITIONS, "grade-4.5", "grade-4.5_mu0.18"]
BLIND_SETTINGS = {"conditions": [*FRICTION_CONDITIONS, "grade-8"]}  # for the blind policies
# Each pair differs in one factor: training length, terrain, preview, or removal of the preview.
ABLATION_PAIRS = [
    ("l0c", "l0"),
    ("l0t", "l0c"),
    ("l1", "l0t"),
    ("l1+blind", "l1"),
    ("idm-grip", "idm"),
]
PARTS = {
    "main": ([*LEARNED_FAMILIES, "l1+blind", "idm", "idm-grip"], {"worlds": 1024}),
    "planner": (CLASSICAL_FAMILIES, {"worlds": 256}),
    "paper": (
        PAPER_FAMILIES,
        {"worlds": 128, "protocol": "paper", "conditions": HEADLINE_CONDITIONS},
    ),
    "paper-classical": (
        ["idm", "pdm"],
        {"worlds": 32, "protocol": "paper", "conditions": HEADLINE_CONDITIONS},
    ),
    "curve": (
        [*LEARNED_FAMILIES, *CLASSICAL_FAMILIES],
        {"worlds": 64, "conditions": HEADLINE_CONDITIONS, "road": {"curve": {"radius": 200}}},
    ),
}


def list_controllers(family: str, seed_count: int) -> list[str]:
    preset, separator, modifier = family.partition("+")
    seeded_names = [f"{preset}-s{seed}{separator}{modifier}" for seed in range(seed_count)]
    return seeded_names if preset in LEARNED_FAMILIES else [family]


def run_part(name: str, output_directory: Path, is_quick: bool) -> None:
    families, settings = PARTS[name]
    if is_quick:
        settings = settings | {"worlds": 7, "conditions": QUICK_CONDITIONS}
    directories = [output_directory / name / family for family in families]
    for family, directory in zip(families, directories, strict=True):
        start_times = read_clocks()
        controllers = list_controllers(family, 2 if is_quick else 4)
        family_settings = settings | (BLIND_SETTINGS if "+" in family else {})
        if not sf3d.evaluate(controllers=controllers, out=directory, **family_settings).reused:
            record_time(output_directory / name, family, start_times)

    start_times = read_clocks()
    contrasts = [pair for pair in ABLATION_PAIRS if set(pair) <= set(families)]
    if "pdm" in families:
        contrasts.append(("pdm", "idm"))
    report_path = sf3d.make_report(
        *directories, out=output_directory / name / "report", contrasts=contrasts
    )
    if name == "main":
        write_findings(sf3d.compare(*directories), output_directory / name / "findings.md")
    record_time(output_directory / name, "report", start_times)
    print(
        f"{report_path}\n\n{(report_path.parent / 'tables/headline.md').read_text('utf-8')}",
        flush=True,
    )


def read_clocks() -> tuple[float, float]:
    return time.perf_counter(), time.process_time()


def record_time(directory: Path, step_name: str, start_times: tuple[float, float]) -> None:
    """Record the time of `step_name` in seconds.json. A resumed step counts only its last run."""
    wall_time, cpu_time = (
        round(end_time - start_time, 1)
        for end_time, start_time in zip(read_clocks(), start_times, strict=True)
    )
    path = directory / "seconds.json"
    seconds = {"wall": wall_time, "cpu": cpu_time}
    write_file_atomically(
        path, (json.loads(path.read_bytes()) if path.exists() else {}) | {step_name: seconds}
    )
    print(f"{directory / step_name}: {wall_time} s", file=sys.stderr, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--quick", action="store_true", help="run a reduced version of every step")
    parser.add_argument("--out", type=Path, metavar="DIR")
    arguments = parser.parse_args()
    if unknown_parts := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown_parts)!r}; choose from {', '.join(PARTS)}")
    sf3d.tune()
    output_root = arguments.out or Path("results/quick" if arguments.quick else "results/study")
    try:
        for part in arguments.parts or PARTS:
            run_part(part, output_root, arguments.quick)
    except sf3d.InputError as error:
        parser.exit(2, f"error: {error}\n")
