"""Finds a model's bytes, in a file of its own or inside a `.task`, a zip or a `.litertlm`."""
