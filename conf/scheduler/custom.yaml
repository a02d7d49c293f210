name: custom     # A learning-rate scheduler of your choice.
_target_: ???    # Any torch LRScheduler. Any further +scheduler.x= goes to its constructor.
interval: epoch  # How often it is stepped: epoch or step.
warmup: 0        # Epochs over which the learning rate first rises linearly from zero.
