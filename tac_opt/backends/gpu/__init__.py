"""LiteRT's GPU: the accelerator of `CompiledModel`, and the classic delegate."""
