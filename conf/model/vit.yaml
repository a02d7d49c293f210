kind: vit
image_size: 224   # Pixels a side that the model resizes to: a multiple of 16.
weights: google/vit-base-patch16-224  # A Hugging Face repository, or a folder with its model.safetensors.
pretrained: true  # Start from those weights.
finetune: all     # What is trained: all, head or lora.
lora_rank: 8      # The rank of LoRA's updates.
