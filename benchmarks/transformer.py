"""Converts a Keras transformer with random weights. It needs TensorFlow, which tac-opt does not.

In an environment of its own: python benchmarks/transformer.py transformer.tflite
"""

import sys
from pathlib import Path

import tensorflow as tf

LAYERS, WIDTH, HEADS, TOKENS = 24, 320, 8, 128


def build() -> tf.keras.Model:
    layers = tf.keras.layers
    x = tokens = layers.Input((TOKENS, WIDTH), batch_size=1)
    for _ in range(LAYERS):
        normal = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(normal, normal)
        hidden = layers.Dense(4 * WIDTH, activation="gelu")(layers.LayerNormalization()(x))
        x = x + layers.Dense(WIDTH)(hidden)
    return tf.keras.Model(tokens, x)


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(tf.lite.TFLiteConverter.from_keras_model(build()).convert())
