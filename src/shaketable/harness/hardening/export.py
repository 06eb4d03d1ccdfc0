"""The ONNX file of a hardened model. If the original is an ONNX file, the new one can replace it."""

from copy import deepcopy
from pathlib import Path

from torch import Tensor, nn

from shaketable.core.examples import Dataset
from shaketable.errors import NotApplicable
from shaketable.harness.config.class_matching import get_model_classes
from shaketable.harness.config.threats import resolve_threat
from shaketable.harness.execution.plan import Plan
from shaketable.harness.hardening.model_files import ONNX_FILE, has_same_decisions, load_onnx_file
from shaketable.harness.hardening.plans import DefendedModel, list_requirements
from shaketable.harness.hardening.selection import LIPSCHITZ, RETRAINING
from shaketable.harness.runner.attack_runner import AttackSurface
from shaketable.harness.storage.task_results import Failure, catch_failure
from shaketable.models.adapter import Adapter
from shaketable.models.exporting import serialize_onnx
from shaketable.models.novelty import Novelty
from shaketable.models.serialization.schema import Datasheet
from shaketable.models.training import apply_in_batches
from shaketable.records.messages import Message


def export_hardened_model(
    plan: Plan, data: Dataset, defended: DefendedModel, temporary_directory: Path
) -> tuple[bytes | None, list[Message]]:
    """Return the file's contents, or None if there can be none, and notes on how to use it."""
    (spec,), whole_model = plan.file.model, deepcopy(defended.model).cpu()
    options, model, x, notes = dict(spec.model_extra or {}), whole_model, data.test.x, []
    has_features = spec.is_user_model and "features" in options
    is_normalized = spec.is_user_model and options.get("normalize") == "window"
    is_lipschitz = defended.layers[-1]["name"] == LIPSCHITZ["name"]
    keeps_features = plan.file.threat[0].at == "features" or all(layer in RETRAINING for layer in defended.layers)
    keeps_interface = str(options.get("load")).lower().endswith(".onnx") and (keeps_features or not has_features)
    if (has_features or is_normalized) and keeps_features:
        model, x = model.get_submodule("network"), apply_in_batches(model.get_submodule("preprocessing"), x)
        notes.append(Message("harden-onnx-takes-features"))
    elif keeps_interface and is_normalized and is_lipschitz and data.rate:
        # The deployed code already z-scores each window, and no proof covers a second z-score inside the file.
        normalizer, *extractors = model.get_submodule("preprocessing").children()
        model, x = nn.Sequential(*extractors, model.get_submodule("network")), normalizer(x)
        notes.append(Message("harden-onnx-takes-normalized"))
    if has_features and not keeps_features:
        notes.append(Message("harden-onnx-takes-signals"))
    rate = None if has_features and keeps_features else data.rate
    vars(model)["datasheet"] = Datasheet(classes=get_model_classes(whole_model) or data.classes, rate=rate)
    if isinstance(graph := catch_failure(serialize_onnx, model, x), Failure):
        return None, [Message("harden-onnx-omitted", reason=graph.reason)]
    if not keeps_interface:
        return graph, [Message("harden-onnx-standard"), *notes]

    def convert_graph(exported: bytes) -> tuple[bytes, list[Message]]:
        converted, omitted_names = _copy_original_interface(exported, plan.user_models[spec.title], x)
        (path := temporary_directory / ONNX_FILE).write_bytes(converted)
        if not has_same_decisions(loaded := load_onnx_file(path, options, data), whole_model, data.test.x):
            raise NotApplicable("With that interface, it would not make the hardened model's decisions.")
        interface_notes = [Message("harden-onnx-replaces", name=Path(options["load"]).name)]
        if omitted_names:
            interface_notes.append(Message("harden-onnx-outputs-omitted", names=omitted_names))
        if is_lipschitz and not _has_proof(plan, data, loaded):
            interface_notes.append(Message("harden-onnx-unprovable"))
        return converted, interface_notes

    if isinstance(result := catch_failure(convert_graph, graph), Failure):
        return graph, [Message("harden-onnx-standard"), Message("harden-onnx-differs", reason=result.reason), *notes]
    return result[0], [*result[1], *notes]


def _has_proof(plan: Plan, data: Dataset, model: nn.Module) -> bool:
    """Return whether a proof method applies to ``model``. None does if a label or a threshold makes its decision."""
    threat = list_requirements(plan.file)[0][1]
    surface = AttackSurface.from_model(model, get_model_classes(model), data, threat.at)
    proofs = surface.create_runner(0).run_proofs(resolve_threat(surface.data, threat), ["any"], {}, None, True)
    return proofs["any"].method is not None


def _copy_original_interface(graph: bytes, original: nn.Module, x: Tensor) -> tuple[bytes, list[str]]:
    from shaketable.models.onnx.interface import copy_interface
    from shaketable.models.onnx.model import OnnxModel

    layers = list(original.modules())
    adapter = next(layer for layer in layers if isinstance(layer, Adapter))
    rule, is_novelty = adapter.threshold_rule, any(isinstance(layer, Novelty) for layer in layers)
    if is_novelty or adapter.is_reconstruction or (rule and adapter.class_count > 2):
        raise NotApplicable("Its decision is a rule on outputs that the hardened model does not have.")
    offsets = [0.0 if index in rule.healthy else rule.threshold for index in range(2)] if rule else []
    return copy_interface(graph, next(layer for layer in layers if isinstance(layer, OnnxModel)), x, offsets)
