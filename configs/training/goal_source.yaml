# The goal task with the sizes and decision rate of SceneFactory's corrected release. Needs a GPU.
preset: goal
seconds: 45
inputs:
  goal: {points: 250, spacing: 1, radius: 15, ahead: 0, neighbours: 8}
  period: 2  # ticks: 30 Hz
  weather: true
ppo:
  worlds: 256
  horizon: 64
  epochs: 5
  minibatches: 64  # SceneFactory uses 4, which needs 6 GB per layer of the road encoder
  learning_rate: 0.0001
  discount: 0.99
  trace_decay: 0.98
  clip: 0.15
  entropy_weight: 0.00001
  encoder: {ego: [64, 64], members: [96, 96]}
  critic_encoder: {ego: [64, 64], members: [96, 96]}
  widths: [128, 64, 64]
  critic_widths: [128, 64, 64]
