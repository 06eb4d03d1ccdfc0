import subprocess
import sys

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shaketable.core import torch_internals as internals

aten = torch.ops.aten


class OperatorCounter(internals.DispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += 1
        return operator(*args, **kwargs or {})


class FunctionCounter(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **kwargs or {})


def test_disabled_modes_see_no_call():
    x = torch.ones(2)
    for mode, disable in (
        (OperatorCounter(), internals.disable_dispatch_modes),
        (FunctionCounter(), internals.disable_function_modes),
    ):
        with mode:
            x.neg()
            with disable():
                x.neg()
        assert mode.count == 1


def test_dispatch_mode_does_not_import_dynamo():
    program = """
import sys, torch
from shaketable.core.torch_internals import DispatchMode
class Mode(DispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})
with Mode():
    torch.ones(2)
sys.exit("torch._dynamo" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_lazy_conjugate_is_resolved_inside_dispatch():
    conjugate, results = torch.tensor([1j]).conj(), []

    class Mode(internals.DispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            with internals.resolve_lazy_views():
                results.append(conjugate + 0)
            return operator(*args, **kwargs or {})

    with Mode():
        torch.ones(1)
    assert results[0].item() == -1j


def test_operator_properties():
    assert internals.get_schema(aten.add_.Tensor).is_mutable
    assert [argument.name for argument in internals.get_schema(aten.relu.default).arguments] == ["self"]
    assert internals.is_composite(aten.linear.default)
    assert not internals.is_composite(aten.relu.default)


def test_tensor_view_and_version():
    x = torch.ones(4)
    assert internals.get_view_base(x[:2]) is x
    assert internals.get_view_base(x) is None
    assert internals.get_version(x) == 0
    assert internals.get_version(x.add_(1)) == 1


def test_hooks_are_detected():
    layer = nn.Linear(2, 2)
    assert not internals.has_custom_call(layer)
    assert not internals.has_backward_hooks(layer.weight)
    layer.weight.register_hook(torch.neg)
    assert internals.has_backward_hooks(layer.weight)
    for register in (layer.register_forward_hook, layer.register_forward_pre_hook):
        with register(lambda *_: None):
            assert internals.has_custom_call(layer)


def test_module_registries():
    layer = nn.Linear(2, 2, bias=False)
    layer.register_buffer("cache", torch.ones(1), persistent=False)
    layer.child = nn.ReLU()
    names = {kind: list(registry) for kind, registry in internals.get_registries(layer).items()}
    assert names == {"parameters": ["weight", "bias"], "buffers": ["cache"], "layers": ["child"]}
    assert internals.get_non_persistent_buffers(layer) == {"cache"}


def test_mode_dependent_layers():
    layers = nn.BatchNorm1d(1), nn.Dropout2d(), nn.LayerNorm(1)
    assert [isinstance(layer, internals.MODE_DEPENDENT_LAYERS) for layer in layers] == [True, True, False]


def test_tree_functions():
    tree = {"a": [1, "text"], "b": (2,)}
    assert internals.tree_leaves(tree) == internals.tree_flatten(tree)[0] == [1, "text", 2]
    assert internals.tree_map_only(int, str, tree) == {"a": ["1", "text"], "b": ("2",)}
