# Any further +model.x= changes that value of the model's config.
kind: transformers
name: ???             # A repository on the Hugging Face Hub, such as facebook/dinov2-small, or a folder that save_pretrained wrote.
image_size: null      # Pixels a side that the model resizes to. null is the model's own.
pretrained: true      # Start from its published weights.
weights: null         # A file to load instead: safetensors, a state dict or a Lightning checkpoint.
weights_prefix: null  # Which of several models in that file, such as state_dict.ema.
finetune: all         # What is trained: all, head or lora.
lora_rank: 8          # The rank of LoRA's updates.
