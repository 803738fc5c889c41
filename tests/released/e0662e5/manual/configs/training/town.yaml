# A driver for the encounters, which never meets routes 8 and 9.
preset: town
scenarios:
  parameters:
    route: {values: [0, 1, 2, 3, 4, 5, 6, 7]}
