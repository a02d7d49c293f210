impulse_noise:
  names: impulse_noise
  severities: [1, 2, 3, 4, 5]
