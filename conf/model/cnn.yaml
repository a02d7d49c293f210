kind: cnn
image_size: null  # null takes the images at their own size.
widths: [24, 48, 96]
