preset: goal
steps: 1000
development_worlds: 0
scenes: {vehicles: 4}
maps: {count: 2, casts: 4}
ppo:
  worlds: 4
  minibatches: 2
  widths: [8, 8]
  critic_widths: [8, 8]
  encoder: {ego: [4, 4], members: [4, 4]}
  critic_encoder: {ego: [4, 4], members: [4, 4]}
