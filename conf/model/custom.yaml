# _target_ is called with any further +model.x=, and with num_classes and in_channels (or in_chans) if it takes them.
kind: custom
_target_: ???            # Your class or function, which makes an nn.Module.
image_size: null         # Pixels a side that the model resizes to. null takes the images at their own size.
crop: 1                  # The share of a photograph's short side that the centre crop keeps. Often 0.875.
interpolation: bilinear  # How images are resized: bilinear or bicubic.
mean: null               # The normalisation's mean for each channel. null measures it on training images.
std: null                # The normalisation's standard deviation for each channel.
weights: null            # A file to load: safetensors, a state dict or a Lightning checkpoint.
weights_prefix: null     # Which of several models in that file, such as state_dict.ema.
finetune: null           # What is trained: all, head or lora. null is all.
lora_rank: null          # The rank of LoRA's updates. null is 8.
