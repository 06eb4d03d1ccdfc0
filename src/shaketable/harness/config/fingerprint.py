"""The operator trace of a model, which decides whether cached results about user code can be reused.

An environment variable, a file, a clock or a network reply can affect a tensor computation only through the operators
that are called and their arguments. Both are hashed. That identifies the function at every input only if no tensor
value reaches Python, where it could select another branch: such a model has no fingerprint.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shaketable.core.seeding import seed_generators
from shaketable.core.torch_internals import DispatchMode, disable_dispatch_modes, tree_flatten, tree_leaves

logger = logging.getLogger("shaketable")

METADATA_FUNCTIONS = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "__len__", "is_cuda", "is_floating_point"}
    | {"is_complex", "is_contiguous", "is_nested", "requires_grad"}
)
"""The torch functions whose result need not be a ``VALUE_FREE_RESULT``. None of them reveals tensor values."""
VALUE_FREE_RESULT = Tensor | torch.dtype | torch.device | torch.layout | None
VALUE_DEPENDENT_TAGS = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})


def compute_fingerprint(model: nn.Module, x: Tensor) -> str | None:
    """Hash the forward and backward passes of a copy of ``model``, in eval and training mode, at three batch sizes.

    Returns None if the operators do not capture the model, or if tracing raises.
    """
    recorder = _OperatorRecorder()
    try:
        model = deepcopy(model)
        for is_training, batch, needs_gradient in ((False, x[:1], False), (False, x, True), (True, x[:2], True)):
            if recorder.uncaptured:  # a backward pass would translate array code for nothing
                break
            model.train(is_training)
            batch = batch.clone().requires_grad_(needs_gradient)
            with seed_generators(0), torch.set_grad_enabled(needs_gradient), recorder:
                with _ValueAccessDetector(recorder.uncaptured):
                    outputs = list(_iterate_tensors(model(batch)))
                recorder.record_call("return", outputs)
                if differentiable := [output.sum() for output in outputs if output.requires_grad]:
                    torch.autograd.grad(differentiable, batch, allow_unused=True)
    except Exception as error:
        recorder.uncaptured.append(f"{type(error).__name__}: {error}")
    if recorder.uncaptured:
        logger.info("Results for this model are not cached, since tracing met %s", recorder.uncaptured[0])
        return None
    return recorder.digest.hexdigest()


class _OperatorRecorder(DispatchMode):
    """Hashes each operator with its arguments: intermediate tensors by their index, other tensors by content."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.digest = sha256()
        self.uncaptured: list[str] = []
        self._tensors: list[Tensor] = []  # keeps each id in _indices unique
        self._indices: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        is_gather = func is torch.ops.aten.index.Tensor and all(
            index is None or index.dtype == torch.long for index in args[1]
        )
        if func.namespace != "aten" or (VALUE_DEPENDENT_TAGS.intersection(func.tags) and not is_gather):
            self.uncaptured.append(str(func))
        self.record_call(str(func), (args, kwargs))
        result = func(*args, **kwargs or {})
        for tensor in _iterate_tensors(result):
            self._register_tensor(tensor)
        return result

    def record_call(self, name: str, arguments: Any) -> None:
        leaves, structure = tree_flatten(arguments)
        self.digest.update(repr((name, structure, [self._encode_argument(leaf) for leaf in leaves])).encode())

    def _encode_argument(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._indices:
            with disable_dispatch_modes():
                content = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            self.digest.update(repr((value.dtype, value.shape)).encode())
            self.digest.update(content)
            self._register_tensor(value)
        return "tensor", self._indices[id(value)]

    def _register_tensor(self, tensor: Tensor) -> None:
        self._indices[id(tensor)] = len(self._tensors)
        self._tensors.append(tensor)


class _ValueAccessDetector(TorchFunctionMode):
    """Records calls such as ``tolist`` and ``numpy``, which hand values to Python without an operator."""

    def __init__(self, uncaptured: list[str]) -> None:
        super().__init__()
        self.uncaptured = uncaptured

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__  # type: ignore[attr-defined]
        if name not in METADATA_FUNCTIONS and not all(
            isinstance(leaf, VALUE_FREE_RESULT) for leaf in tree_leaves(result)
        ):
            self.uncaptured.append(name)
        return result


def _iterate_tensors(value: Any) -> Iterator[Tensor]:
    return (leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
