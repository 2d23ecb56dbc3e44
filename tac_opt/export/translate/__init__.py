"""The drop-in for upstream TAC: its command line, its Python entry point and its MLIR."""
