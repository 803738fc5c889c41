# An ego policy for the encounter template, with routes 8 and 9 held out.
preset: town
scenarios:
  parameters:
    route: {values: [0, 1, 2, 3, 4, 5, 6, 7]}
