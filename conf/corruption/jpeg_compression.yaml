jpeg_compression:
  names: jpeg_compression
  severities: [1, 2, 3, 4, 5]
