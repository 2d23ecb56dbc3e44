"""The exported folder: files that run on stock LiteRT."""
