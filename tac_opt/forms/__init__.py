"""An op in another number format: widened to float, or narrowed to integers."""
