"""Running models and exported plans on LiteRT."""
