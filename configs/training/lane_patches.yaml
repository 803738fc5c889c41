# The l1 preset with over half of its bands replaced by single-lane patches of the same friction.
preset: l1
surfaces: {band: 0.2, lane_patch: 0.25}
