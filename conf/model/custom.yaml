# _target_ is called with any further +model.x=, and with num_classes and in_channels (or in_chans) if it takes them.
kind: custom
_target_: ???
image_size: null  # null takes the images at their own size.
mean: null  # One value for each channel. null measures both on training images.
std: null
