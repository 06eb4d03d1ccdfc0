"""TensorFlow Lite files: LiteRT evaluates them, and the ONNX translator gives their gradients."""
