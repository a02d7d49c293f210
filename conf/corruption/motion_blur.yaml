motion_blur:
  names: motion_blur
  severities: [1, 2, 3, 4, 5]
