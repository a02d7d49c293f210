# Any further +model.x= goes to timm.create_model.
kind: timm
name: ???             # timm's name for it, such as resnet18.a1_in1k.
image_size: null      # Pixels a side that the model resizes to. null is the model's own.
pretrained: true      # Start from its published weights.
weights: null         # A file to load instead: safetensors, a state dict or a Lightning checkpoint.
weights_prefix: null  # Which of several models in that file, such as state_dict.ema.
finetune: all         # What is trained: all, head or lora.
lora_rank: 8          # The rank of LoRA's updates.
