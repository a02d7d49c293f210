kind: preresnet
image_size: null  # null takes the images at their own size.
depth: 164
