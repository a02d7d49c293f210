shot_noise:
  names: shot_noise
  severities: [1, 2, 3, 4, 5]
