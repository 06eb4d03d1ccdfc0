"""The ONNX package's own node tests. A case may be refused, but a translated case must give the expected values."""

import importlib
import pkgutil
import warnings

import numpy as np
import onnx
import torch
from onnx.backend.test.case import node as node_cases

from shaketable.models.onnx.operators import OPERATORS
from shaketable.models.onnx.translation import Translation
from shaketable.models.translation import TranslationError


def collect_cases():
    """Importing a module generates its cases, so only the modules of translated operators are imported."""
    operators = {name.lower() for name in OPERATORS}
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for module in pkgutil.iter_modules(node_cases.__path__):
            if module.name.replace("_", "").replace("batchnorm", "batchnormalization") in operators:
                importlib.import_module(f"{node_cases.__name__}.{module.name}")
    return [case for case in node_cases._NodeTestCases if "_expanded" not in case.name]


def translate_output(case, index):
    """Return output ``index``, with the case's inputs as initializers."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    for info, value in zip(model.graph.input, case.data_sets[0][0], strict=True):
        tensor = value if isinstance(value, onnx.TensorProto) else onnx.numpy_helper.from_array(np.asarray(value))
        model.graph.initializer.append(tensor)
        model.graph.initializer[-1].name = info.name
    return Translation(model, "unused", model.graph.output[index].name, torch.zeros(1), None)(torch.zeros(1))


def test_translated_node_cases_match_expected_outputs():
    translated_names, wrong_names = set(), []
    for case in collect_cases():
        if not all(info.type.HasField("tensor_type") for info in case.model.graph.input):
            continue
        for index, expected in enumerate(case.data_sets[0][1]):
            try:
                actual = translate_output(case, index).double().numpy()
            except TranslationError:
                continue
            translated_names.add(case.name)
            expected = onnx.numpy_helper.to_array(expected) if isinstance(expected, onnx.TensorProto) else expected
            tolerance = {"float16": 2e-3, "bfloat16": 2e-2}.get(expected.dtype.name, 1e-5)
            expected = np.asarray(expected).astype(np.float64)
            if actual.shape != expected.shape or not np.allclose(
                actual, expected, max(case.rtol, tolerance), tolerance, True
            ):
                wrong_names.append(f"{case.name}[{index}]")
    assert not wrong_names
    assert len(translated_names) > 850
