# Pairwise coverage of the hazards on one street; --strength 3 covers all triples.
#   sf3d generate configs/scenarios/corner_cases.yaml --method covering
template: corner-case
parameters:
  friction: {values: [0.2, 0.6, 1]}
  water: {values: [0, 2]}
constraints:
  - water == 0 or weather == rain
  - weather != snow or friction < 1
  - occluder == none or pedestrian != none
