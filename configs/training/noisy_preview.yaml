# The l1 preset with a noisy, delayed sensor: sf3d train configs/training/noisy_preview.yaml
preset: l1
steps: 1e7
inputs:
  preview: {mu_noise: 0.1, grade_noise: 0.01, delay: 0.3, range: 35}
surfaces: {band: 0.3, lane_patch: 0.3}
rewards: {crowding: -0.5}
