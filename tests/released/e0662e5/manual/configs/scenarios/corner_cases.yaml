# Every pair of hazards along one street, or with --strength 3 every triple.
#   sf3d generate configs/scenarios/corner_cases.yaml --method covering
template: corner-case
parameters:
  friction: {values: [0.2, 0.6, 1]}
  water: {values: [0, 2]}
constraints:
  - water == 0 or weather == rain
  - weather != snow or friction < 1
  - occluder == none or pedestrian != none
