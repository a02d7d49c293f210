defocus_blur:
  names: defocus_blur
  severities: [1, 2, 3, 4, 5]
