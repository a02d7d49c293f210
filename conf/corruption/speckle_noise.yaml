speckle_noise:
  names: speckle_noise
  severities: [1, 2, 3, 4, 5]
