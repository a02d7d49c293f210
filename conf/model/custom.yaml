# _target_ is called with any further +model.x=, and with num_classes and in_channels (or in_chans) if it takes them.
kind: custom
_target_: ???
image_size: null  # null takes the images at their own size.
crop: 1           # The share of a photograph's short side that the centre crop keeps. Often 0.875.
interpolation: bilinear
mean: null  # One value for each channel. null measures both on training images.
std: null
weights: null         # A file to load: safetensors, a state dict or a Lightning checkpoint.
weights_prefix: null  # Which of several models in that file, such as state_dict.ema.
