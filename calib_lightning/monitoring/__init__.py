"""With no labels: whether new images have shifted, what that costs, and how to adapt to them."""
