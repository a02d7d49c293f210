quick:
  names: [gaussian_noise, defocus_blur, fog, jpeg_compression]
  severities: [1, 3, 5]
