# A car cuts in and brakes, on a winter highway.
#   sf3d generate configs/scenarios/winter_cut_in.yaml --count 20000 --tag winter
template: cut-in
vehicle: {tire: pacejka, abs: true}
parameters:
  speed: {mean: 25, sd: 3, low: 15, high: 33}  # m/s
  gap: [5, 40]  # m
  braking: [0, 2]  # m/s²
  friction: {low: 0.1, high: 0.8, log: true}
  water: 0
  weather: {clear: 5, snow: 4, fog: 1}
constraints:
  - gap > 0.3 * speed
  - weather != snow or friction < 0.4
  - braking < 9.81 * friction  # the cut-in vehicle is kinematic, so friction does not limit its braking
