gaussian_noise:
  names: gaussian_noise
  severities: [1, 2, 3, 4, 5]
