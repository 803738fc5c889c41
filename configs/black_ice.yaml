# Custom and built-in road conditions: sf3d eval configs/black_ice.yaml
worlds: 64
conditions: [mu0.08, icy_descent, bridge, puddles]
custom_conditions:
  icy_descent: {mu: 0.1, grade: -6}
  bridge: # ice on both lanes where the queue brakes for the merge
    patches:
      - {shape: band, start: 45, end: 95, lane: both, mu: 0.08}
  puddles:
    patches:
      - {shape: disc, station: 65, offset: -2, radius: 4, mu: 0.05}
      - {shape: rectangle, station: 85, offset: 1, length: 14, width: 2, angle: 0.3, mu: 0.05}
