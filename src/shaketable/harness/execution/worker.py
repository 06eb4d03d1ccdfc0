"""The state that tasks share within one process: the data on its device, loaded models, and the attacker."""

import os
import platform
import time
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import sha256
from typing import TYPE_CHECKING

import torch
from torch import nn

from shaketable.attacks.poisoning import LabelFlip, Trigger
from shaketable.attacks.scenario import Knowledge
from shaketable.core.examples import Dataset
from shaketable.core.reading import ModelFunction
from shaketable.core.seeding import derive_seed, seed_generators
from shaketable.errors import InputError
from shaketable.harness.config.audit_file import ThreatSection
from shaketable.harness.config.class_matching import get_model_classes
from shaketable.harness.config.fingerprint import compute_fingerprint
from shaketable.harness.config.threats import resolve_threat
from shaketable.harness.runner.attack_runner import Attacker, AttackRunner, AttackSurface
from shaketable.harness.storage.archive import ArchiveWriter
from shaketable.harness.storage.task_cache import CacheKey
from shaketable.harness.storage.task_results import ModelResult, catch_failure
from shaketable.limits import compute_chunk_size
from shaketable.models.adapter import Adapter, adapt_model
from shaketable.models.array_models import ArrayFunctionModel, Estimator
from shaketable.models.serialization.files import deserialize_model, serialize_model
from shaketable.models.state import preserve_state
from shaketable.models.surrogates import get_default_builder
from shaketable.records.messages import Message

if TYPE_CHECKING:
    from shaketable.harness.execution.plan import Plan

MAX_CACHED_MODELS, MAX_CACHED_ELEMENTS = 16, 2**26
"""Limits on the models that stay loaded, each of which may hold a preprocessed copy of the data."""
DEFAULT_TRIGGER_FREQUENCY = 0.13
"""In cycles per sample."""


@dataclass(frozen=True)
class ModelCheckpoint:
    """A trained model between tasks: the bytes of its file, or the module itself if it cannot be saved."""

    key: CacheKey
    model: bytes | nn.Module = field(compare=False, repr=False)
    code_checksums: tuple[str, ...] = field(compare=False)
    """One for each component of the model that is user code."""
    result: ModelResult = field(compare=False)


@dataclass(frozen=True)
class Setting:
    """The conditions under which a model is built and tested."""

    seed: int
    threat: ThreatSection = field(hash=False)
    poison: str | None
    """The attack on the training data, if the threat is at training time."""

    @property
    def capabilities(self) -> str:
        """Identifies what the attacker may do, independently of the threat's name."""
        return repr((self.threat.model_dump(exclude={"name"}), self.poison))

    def create_poison_attack(self, rate: float | None) -> LabelFlip:
        fraction, trigger_hz = self.threat.poison, self.threat.trigger_hz
        assert fraction is not None
        frequency = trigger_hz / rate if trigger_hz and rate else DEFAULT_TRIGGER_FREQUENCY
        return Trigger(fraction, frequency) if self.poison == "trigger" else LabelFlip(fraction)


class TaskWorker:
    def __init__(self, plan: "Plan", device: torch.device) -> None:
        self.plan, self.device = plan, device
        self.data = plan.data.map_splits(lambda split: split.to(device))
        self._knowledge: dict[object, Knowledge] = {}
        element_count = plan.data.train.x.numel() + plan.data.test.x.numel()
        cache_size = min(MAX_CACHED_MODELS, compute_chunk_size((0, element_count), MAX_CACHED_ELEMENTS))
        self.get_poisoned_data = lru_cache(1)(self._poison_data)
        self._get_surface = lru_cache(cache_size)(self._create_surface)
        self._get_runner = lru_cache(cache_size)(AttackSurface.create_runner)

    def describe_hardware(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        capability = torch.backends.cpu.get_cpu_capability()
        return f"{platform.machine()} CPU ({capability}, {os.cpu_count()} cores), {platform.system()}"

    def save_model(
        self,
        archive: ArchiveWriter,
        model: nn.Module,
        classes: tuple[str, ...] | None,
        start_time: float,
        has_user_code: bool,
    ) -> ModelResult:
        """Write ``model`` to ``archive``. Later tasks test that file, so it must give exactly the same outputs."""
        functions = (layer for layer in model.modules() if not isinstance(layer, Estimator))
        is_opaque = any(isinstance(layer, ArrayFunctionModel) and layer.no_gradient_reason for layer in functions)
        result = ModelResult(classes=classes, seconds=time.perf_counter() - start_time, is_self_contained=not is_opaque)
        expected_checksum, data = self._compute_output_checksum(model), self.data
        try:
            saved = serialize_model(model, classes=classes or data.classes, shape=data.test.x.shape[1:], rate=data.rate)
            reloaded = deserialize_model(saved, self.plan.code.packages).to(self.device)
            if self._compute_output_checksum(reloaded) != expected_checksum:
                raise InputError("A saved copy gives different outputs.")
        except InputError as error:
            result.unsaved_model, result.unsaved_reason = model, Message.from_value(str(error))
            return result
        archive.write_model(saved)
        result.fingerprint = compute_fingerprint(reloaded, data.test.x[:8]) if has_user_code else None
        return result

    def load_model(self, checkpoint: ModelCheckpoint) -> nn.Module:
        if isinstance(model := checkpoint.model, bytes):
            model = deserialize_model(model, self.plan.code.packages)
        return model.to(self.device)

    def matches_fingerprint(self, checkpoint: ModelCheckpoint | None) -> bool:
        """Return whether the model's user code still computes, in this process, what its cache key says."""
        if checkpoint is None or not checkpoint.code_checksums:
            return True
        fingerprint = catch_failure(lambda: compute_fingerprint(self.load_model(checkpoint), self.data.test.x[:8]))
        return bool(fingerprint == checkpoint.result.fingerprint)

    def get_surface(self, checkpoint: ModelCheckpoint, setting: Setting) -> AttackSurface:
        return self._get_surface(checkpoint, setting.threat.at, setting if setting.poison else None)

    def prepare_attack(self, checkpoint: ModelCheckpoint, setting: Setting) -> tuple[AttackRunner, Attacker]:
        surface, threat, seed = self.get_surface(checkpoint, setting), setting.threat, setting.seed
        data = surface.data

        def train_surrogates(knowledge: Knowledge, generator: torch.Generator) -> list[ModelFunction]:
            builders = [surrogate.function for surrogate in self.plan.surrogates] or [get_default_builder(data)]
            adapters = [Adapter(build(data, generator).eval(), knowledge.examples.x[:8]) for build in builders]
            for adapter in adapters:
                adapter.prepare_gradients(knowledge.examples.x)
            return [*adapters]

        # Models with the same input data use one attacker, with its surrogates and transfer attacks.
        data_key = seed, setting.poison and setting, data.classes, surface.preprocessing is not None and data.checksum
        knowledge = Knowledge(
            data.train,
            train_surrogates,
            is_waveform=data.rate is not None,
            seed=seed,
            has_user_surrogates=bool(self.plan.surrogates),
        )
        knowledge = self._knowledge.setdefault(data_key, knowledge)
        runner = self._get_runner(surface, seed)
        return runner, Attacker(resolve_threat(data, threat), threat.access, threat.queries, knowledge)

    def _create_surface(self, checkpoint: ModelCheckpoint, at: str, poison_setting: Setting | None) -> AttackSurface:
        model = self.load_model(checkpoint)
        data = self.get_poisoned_data(poison_setting) if poison_setting else self.data
        return AttackSurface.from_model(model, checkpoint.result.classes, data, at)

    def _poison_data(self, setting: Setting) -> Dataset:
        with seed_generators(derive_seed(setting.seed, "poison")) as generator:
            attack = setting.create_poison_attack(self.data.rate)
            return attack.poison_dataset(self.data, resolve_threat(self.data, setting.threat), generator)

    def _compute_output_checksum(self, model: nn.Module) -> str:
        """Return a hash of the exact outputs of ``model`` on 2 to 32 evenly spaced test examples."""
        x = self.data.test.x
        x = x[:: -(-len(x) // max(2, min(32, 2**17 // x[0].numel())))]
        with torch.no_grad(), seed_generators(0), preserve_state(model):
            outputs = adapt_model(model, x[:8], len(get_model_classes(model) or self.data.classes))(x)
        arrays = (output.cpu().double().numpy() for output in outputs if output is not None)
        return sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
