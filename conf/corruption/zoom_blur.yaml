zoom_blur:
  names: zoom_blur
  severities: [1, 2, 3, 4, 5]
