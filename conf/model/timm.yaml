# Any further +model.x= goes to timm.create_model.
kind: timm
name: ???
image_size: null  # null is the model's own.
pretrained: true
