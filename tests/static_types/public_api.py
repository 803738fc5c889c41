"""Calls that mypy must reject. Run: mypy tests/static_types/public_api.py

`warn_unused_ignores` makes each `type: ignore` an assertion that its error is reported.
"""

from typing import assert_type

import sf3d_jax as sf3d

sf3d.rolout(1, 2)  # type: ignore[attr-defined]
sf3d.rollout("wrong")  # type: ignore[call-arg, arg-type]
assert_type(sf3d.load_results("results/example"), sf3d.Results)
