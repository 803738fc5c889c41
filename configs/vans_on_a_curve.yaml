# Custom road, traffic and vehicle settings: sf3d eval configs/vans_on_a_curve.yaml
conditions: [mu0.35, mu0.18, mu0.08, grade-8]
protocol: paper
road:
  curve: {radius: -200, start: 20, end: 220}
traffic:
  vehicles: 8
  closing: 4
  closing_speed: [8, 14]
vehicle:
  mass: 2600
  roll_inertia: 1500
  pitch_inertia: 6000
  yaw_inertia: 6000
  length: 5.9
  width: 2.0
  height: 2.7
  centre_height: 1.1
  front_axle: 1.7
  rear_axle: 1.95
  spring_rate: 70000
  damper_rate: 6000
  tire: {cornering_stiffness: 80000}
