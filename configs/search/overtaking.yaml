# Overtaking a slow vehicle. In most samples the distance to the oncoming vehicle is sufficient.
template: overtaking
parameters:
  speed: {mean: 19, sd: 1.5, low: 14, high: 28}
  slow_speed: {mean: 7, sd: 1, low: 3, high: 14}
  distance: {mean: 360, sd: 40, low: 50, high: 500}
  width: {mean: 4.3, sd: 0.15, low: 3, high: 5}
  friction: {mean: 0.9, sd: 0.09, low: 0.15, high: 1.1}
  grade: {mean: 0, sd: 2, low: -8, high: 8}
