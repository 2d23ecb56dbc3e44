"""The `.tflite` format: file to graph and back, losing nothing."""
