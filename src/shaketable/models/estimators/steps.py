"""The argument of every builder: a fitted estimator, one of its methods, and real inputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from shaketable.models.estimators.layers import compute_spread, convert_to_tensor


@dataclass(frozen=True)
class Step:
    estimator: Any
    method: str
    data: Any
    """A batch of inputs as the original receives them: an array, a DataFrame or a sparse matrix."""
    translator: Callable[["Step"], nn.Module]

    @property
    def sample(self) -> Tensor:
        return convert_to_tensor(self.data)

    def run_original(self, data: Any = None, method: str | None = None) -> Any:
        """Call the estimator on a copy of ``data``, since a step with ``copy=False`` overwrites its input."""
        data = self.data if data is None else data
        if isinstance(data, np.ndarray) and data.ndim == 2 and hasattr(self.estimator, "feature_names_in_"):
            data = pd.DataFrame(data, columns=self.estimator.feature_names_in_)
        return getattr(self.estimator, method or self.method)(data.copy() if hasattr(data, "copy") else data)

    def translate_part(self, estimator: Any, method: str | None = None, data: Any = None) -> nn.Module:
        """Return the checked translation of ``estimator``, by default for this step's method and inputs."""
        data = self.data if data is None else data
        return self.translator(replace(self, estimator=estimator, method=method or self.method, data=data))

    def measure_spread(self, module: nn.Module) -> Tensor:
        """Return the standard deviation of each output of ``module`` on the sample."""
        with torch.no_grad():
            return compute_spread(module(self.sample))


type Builder = Callable[[Step], nn.Module]
"""Returns the translation, with a single output as one column or as a vector, or raises NotImplementedError."""
type BuilderTable = dict[str, dict[str, Builder]]
"""Maps the name of a scikit-learn class or base class, and then the name of a method, to its builder."""

SCORE_METHODS = ("predict", "predict_proba", "decision_function", "score_samples", "logits")


def select_method(estimator: Any, *methods: str) -> str:
    """Return the first of ``methods`` that ``estimator`` has."""
    for method in methods:
        if hasattr(estimator, method):
            return method
    raise NotImplementedError(f"it has none of {', '.join(methods)}")
