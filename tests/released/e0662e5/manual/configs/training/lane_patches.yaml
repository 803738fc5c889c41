# L1 with over half of its bands replaced by patches in one lane, of the same friction.
preset: l1
surfaces: {band: 0.2, lane_patch: 0.25}
