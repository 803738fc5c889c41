"""Compare the Lanelet2 maps in a directory with the `lanelet2` package's reading of them.

pip install lanelet2 && python experiments/lanelet_agreement.py DIRECTORY
"""

import math
import sys
from collections import Counter, defaultdict
from pathlib import Path

from lanelet2 import io, projection, routing, traffic_rules

from sf3d_jax.formats.loader import read_source
from sf3d_jax.formats.xml import read_xml

RULES = traffic_rules.create(traffic_rules.Locations.Germany, traffic_rules.Participants.Vehicle)


def compare_map(path: Path) -> None:
    if (source := read_source(path)).format != "Lanelet2":
        return
    first_node = read_xml(path).find("node")
    origin = io.Origin(float(first_node.get("lat")), float(first_node.get("lon")))
    reference_map, _ = io.loadRobust(str(path), projection.LocalCartesianProjector(origin))
    graph = routing.RoutingGraph(reference_map, RULES)
    lanes_by_name = defaultdict(list)
    for lane in source.lanes:
        lanes_by_name[lane.name].append(lane)
    counts = Counter()
    max_error = 0.0
    for lanelet in reference_map.laneletLayer:
        lanes = lanes_by_name[str(lanelet.id)]
        for bound, border in (
            (lanelet.leftBound, lanes[0].left),
            (lanelet.rightBound, lanes[0].right),
        ):
            for index in (0, -1):
                point = list(bound)[index]
                max_error = max(max_error, math.dist((point.x, point.y), border[index, :2]))
        directions = [
            direction for direction in (lanelet, lanelet.invert()) if RULES.canPass(direction)
        ]
        counts["lanelets"] += 1
        counts["use mismatches"] += len(directions) != sum(lane.use == "driving" for lane in lanes)
        for direction, lane in zip(directions, lanes, strict=False):
            expected_names = {str(successor.id) for successor in graph.following(direction)}
            successor_lanes = (source.lanes[index] for index in lane.successors)
            actual_names = {
                successor.name for successor in successor_lanes if successor.use == "driving"
            }
            counts.update(
                {
                    "links": len(expected_names),
                    "links that differ": len(expected_names ^ actual_names),
                }
            )
    print(f"{path.name}: {dict(counts)}; ends within {max_error:.1e} m")


if __name__ == "__main__":
    for file in sorted(Path(sys.argv[1]).rglob("*.osm")):
        compare_map(file)
