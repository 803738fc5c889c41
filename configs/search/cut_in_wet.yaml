# A cut-in on a wet road. IDM's failure rate is about 1e-3, which Monte Carlo sampling can estimate.
template: cut-in
parameters:
  friction: [0.4, 1.0]
  weather: {clear: 0.7, rain: 0.2, snow: 0.05, fog: 0.05}
constraints:
  - gap > 0.4 * speed
