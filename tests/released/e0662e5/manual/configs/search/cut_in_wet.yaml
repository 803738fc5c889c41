# A cut-in on a damp road, which IDM fails about once in a thousand: often enough for brute force.
template: cut-in
parameters:
  friction: [0.4, 1.0]
  weather: {clear: 0.7, rain: 0.2, snow: 0.05, fog: 0.05}
constraints:
  - gap > 0.4 * speed
