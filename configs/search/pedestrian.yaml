# A pedestrian crosses ahead of the ego, in some samples occluded by a parked vehicle.
template: pedestrian
parameters:
  speed: {mean: 11, sd: 1.5, low: 5, high: 17}
  pace: {mean: 1.5, sd: 0.3, low: 0.6, high: 3}
  lead: {mean: 1.9, sd: 0.45, low: -1, high: 4.5}
  motion: {crosses: 0.95, stops: 0.05}
  friction: {mean: 0.8, sd: 0.12, low: 0.15, high: 1.1}
  grade: {mean: 0, sd: 2, low: -8, high: 8}
