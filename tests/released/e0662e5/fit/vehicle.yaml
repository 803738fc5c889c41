# Fitted by sf3d identify: [rolling_resistance, drag]
# Not determined by the log, so left at the start: [steering_lock]
# All other values are the starting vehicle's.
vehicle:
  model: wheels
  mass: 1500.0
  roll_inertia: 550.0
  pitch_inertia: 2300.0
  yaw_inertia: 2500.0
  length: 4.6
  width: 1.85
  height: 1.45
  clearance: 0.18
  centre_height: 0.55
  front_axle: 1.25
  rear_axle: 1.45
  track: 1.6
  wheel_radius: 0.33
  wheel_inertia: 1.2
  spring_rate: 35000.0
  damper_rate: 3500.0
  bump_travel: 0.1
  bump_rate: 350000.0
  max_acceleration: 4.91
  max_braking: 8.0
  front_drive_share: 0.0
  front_brake_share: 0.65
  top_speed: 60.0
  steering_lock: 0.55
  steering_rate: 1.5
  drag: 0.5000090811935299
  rolling_resistance: 0.014998689594185148
  tire:
    model: linear
    slip_stiffness: 70000.0
    cornering_stiffness: 55000.0
    mu: 1.05
  abs: false
  traction_control: false
