"""Grouping of controllers named `NAME-s0`, `NAME-s1` and so on into the family `NAME`."""

import re
from collections.abc import Collection

_SEEDED_NAME = re.compile(r"(?P<stem>.+)-s(?P<seed>\d+)(?P<suffix>\+blind|\.npz|/)?")


def group_families(controllers: Collection[str]) -> dict[str, dict[str, str]]:
    """Map each family or single controller to its members by training seed.

    A single seed keeps its full name. A family whose name is also a controller's gets `-s*`.
    """
    candidates: dict[tuple[str, str | None], dict[str, str]] = {}
    for name in controllers:
        match = _SEEDED_NAME.fullmatch(name)
        key = (match["stem"], match["suffix"] or "") if match else (name, None)
        candidates.setdefault(key, {})[match["seed"] if match else ""] = name
    groups = {}
    for (stem, suffix), members in candidates.items():
        if len(members) == 1:
            [name] = members.values()
            groups[name] = {"": name}
        else:
            wildcard = "-s*" if f"{stem}{suffix}" in controllers else ""
            groups[f"{stem}{wildcard}{suffix}"] = {
                seed: members[seed] for seed in sorted(members, key=int)
            }
    return groups
