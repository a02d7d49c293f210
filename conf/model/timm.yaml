# Any further +model.x= goes to timm.create_model.
kind: timm
name: ???
image_size: null  # null is the model's own.
pretrained: true
weights: null         # A file to load instead: safetensors, a state dict or a Lightning checkpoint.
weights_prefix: null  # Which of several models in that file, such as state_dict.ema.
