"""Qualcomm's Hexagon NPU. Its marks also steer the other NPUs behind LiteRT's plug-ins."""
