spatter:
  names: spatter
  severities: [1, 2, 3, 4, 5]
