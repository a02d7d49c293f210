quick:
  names: [gaussian_noise, defocus_blur, fog, jpeg_compression]  # The corruptions of this selection.
  severities: [1, 3, 5]  # Their severities, from 1 to 5.
