"""What float16 does to a model, and the changes that make it safe there."""
