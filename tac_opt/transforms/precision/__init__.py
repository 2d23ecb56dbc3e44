"""An op in another dtype: widened to float, or narrowed to integers."""
