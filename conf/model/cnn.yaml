kind: cnn             # Which architecture: set it with model=.
image_size: null      # Pixels a side that the model resizes to. null takes the images at their own size.
widths: [24, 48, 96]  # The channels of each stage.
