"""The placement problem and its one scorer. Nothing here knows of TFLite or of a solver."""
