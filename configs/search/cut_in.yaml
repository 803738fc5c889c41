# A cut-in with a typical gap, after which the cut-in vehicle brakes.
template: cut-in
parameters:
  gap: {mean: 30, sd: 6, low: 8, high: 60}
  braking: {mean: 0.5, sd: 0.7, low: 0, high: 8}
  friction: {mean: 0.8, sd: 0.12, low: 0.15, high: 1.1}
  grade: {mean: 0, sd: 2, low: -8, high: 8}
  weather: {clear: 0.7, rain: 0.2, snow: 0.05, fog: 0.05}
constraints:
  - gap > 0.4 * speed
