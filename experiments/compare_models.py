"""Compare vehicle models on the lane closure, for docs/benchmarks/validation.md."""

import sf3d_jax as sf3d

MODELS = {
    "Bicycle": {"model": "bicycle"},
    "Linear tire (the default)": {},
    "Magic Formula": {"tire": "pacejka"},
    "with ABS": {"tire": "pacejka", "abs": True},
    "with ABS and traction control": {"tire": "pacejka", "abs": True, "traction_control": True},
}
CONTROLLERS, CONDITIONS = ["idm", "l1-s0"], ["mu0.18", "mu0.08", "mu0.05"]

sf3d.tune()
print("| Controller | Model | Reference |", " | ".join(CONDITIONS), "|")
for name in CONTROLLERS:
    for label, vehicle in MODELS.items():
        results = sf3d.evaluate(
            controllers=name, conditions=CONDITIONS, vehicle=vehicle, worlds=128
        )
        reference, *cells = results.cells
        changes = (
            f"{cell.delta:+.2f} [{cell.delta_low:+.2f}, {cell.delta_high:+.2f}]" for cell in cells
        )
        print(
            f"| `{name}` | {label} | {reference.passage:.2f} |",
            " | ".join(changes),
            "|",
            flush=True,
        )
