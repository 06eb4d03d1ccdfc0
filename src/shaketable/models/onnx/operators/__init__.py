"""The ONNX operators that signal models use, each as a torch function.

A function takes the node's inputs by position and its attributes by name, in snake case. In its signature:

- An input whose annotation has no ``Tensor`` in it arrives as Python numbers. So one function serves the opsets in
  which ``axes`` is an attribute, and those in which it is an input.
- A parameter named ``opset`` gets the graph's opset, and one named ``outputs`` the number of the node's outputs.
  One named ``example_shape`` gets the first input's shape at batch size 1, if the graph runs at that batch size.
- An attribute without a parameter is an error, and is never ignored.
- Saved models store the keys of ``OPERATORS`` and the names of keyword parameters, so neither may be renamed.
"""

from collections.abc import Callable
from typing import Any

from shaketable.models.onnx.operators import arithmetic, fused, layers, ml, neighbors, quantized, shapes, tflite, trees

OPERATORS: dict[str, Callable[..., Any]] = (
    arithmetic.OPERATORS
    | fused.OPERATORS
    | quantized.OPERATORS
    | layers.OPERATORS
    | ml.OPERATORS
    | neighbors.OPERATORS
    | shapes.OPERATORS
    | tflite.OPERATORS
    | trees.OPERATORS
)
