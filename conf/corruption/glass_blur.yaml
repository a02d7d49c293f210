glass_blur:
  names: glass_blur
  severities: [1, 2, 3, 4, 5]
