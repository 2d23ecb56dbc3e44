"""Arm's Ethos-U NPUs, for which Vela compiles and which TFLite Micro runs."""
