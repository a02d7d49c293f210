gaussian_blur:
  names: gaussian_blur
  severities: [1, 2, 3, 4, 5]
