"""A run's models, and the work of one step."""

import contextlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from quartet.errors import InputError
from quartet.precision import overflows_float16
from quartet.pretrained import adapter_of, context_length, load_config
from quartet.quantization import stored_format
from quartet.v1.trainer_pb2 import HEAD_POLICY
from quartet.vllm_support import NOT_INSTALLED, adapter_obstacle, model_obstacle
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.data.dataset import Dataset
from quartet_coordinator.data.images import is_multimodal
from quartet_coordinator.settings.agents import FrozenConfig
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.sizing.adapter_checks import check_adapters
from quartet_coordinator.sizing.adapter_size import AdapterSize
from quartet_coordinator.sizing.hardware import Hardware
from quartet_coordinator.sizing.roles import Roles, reward_models, training_roles
from quartet_coordinator.sizing.shape import Shape


def colocated_length(frozen: FrozenConfig) -> int:
    return min(frozen.max_length, context_length(load_config(frozen.model)) or frozen.max_length)


@dataclass(frozen=True)
class StepShape:
    """It describes one step's data. A supervised example counts as a group with one response."""

    groups: int
    samples: int
    prompt: float  # This is the mean number of tokens.
    response: float  # This is the largest number of tokens.
    longest: int

    @classmethod
    def of(cls, config: Config, mean: float, longest: int) -> Self:
        """`mean` and `longest` are the lengths of the prompts, or of the supervised examples."""
        if ALGORITHMS[config.algorithm].samples:
            return cls.of_prompts(config, mean, longest)
        return cls(config.train.batch_size, 1, 0, mean, longest)

    @classmethod
    def of_prompts(cls, config: Config, mean: float, longest: int) -> Self:
        rollout, most = config.rollout, config.rollout.max_new_tokens
        if config.environments:
            context = context_length(load_config(config.model.name)) or 2**31
            most = max(1, min(config.environment.max_tokens, context) - longest)
        return cls(rollout.prompts_per_step, rollout.samples_per_prompt, mean, most, longest + most)

    @classmethod
    def in_data(cls, config: Config, dataset: Dataset) -> Self:
        lengths = dataset.store.column("length")[dataset.distinct]
        first = dataset.train[0]
        sides = len(getattr(first, "sequences", [first]))
        return cls.of(config, sides * float(lengths.mean()), sides * int(lengths.max()))

    @property
    def sequences(self) -> int:
        return self.groups * self.samples

    @property
    def targets(self) -> float:
        return self.sequences * self.response

    @property
    def tokens(self) -> float:
        """Counts each prompt once, however many responses it has."""
        return self.groups * self.prompt + self.targets


@dataclass(frozen=True)
class Workload:
    config: Config
    step: StepShape
    roles: Roles
    # The keys are the roles other than `reward`, and `draft`.
    shapes: dict[str, Shape]
    scorers: list[Shape]
    colocated_models: dict[str, Shape] = field(default_factory=dict)  # Each replica holds these.

    @classmethod
    def of(cls, config: Config, step: StepShape, roles: Roles | None = None) -> Self:
        """By default, the roles are those of a training run."""
        roles = training_roles(config) if roles is None else roles
        check_adapters(config, roles)
        model, head, shapes = config.model, ALGORITHMS[config.algorithm].head, {}
        for role in roles - {"reward"}:
            logits = role != "critic" and head == HEAD_POLICY
            name = getattr(model, role, None) or model.name
            multimodal = is_multimodal(model.name, config.data)
            shapes[role] = Shape.of(load_config(name), has_logits=logits, multimodal=multimodal)
        if "rollout" in shapes and (draft := config.rollout.speculate) and draft != "ngram":
            shapes["draft"] = Shape.of(load_config(draft))
        scorers = []
        for name in reward_models(config, roles):
            # The model may exist only on the host of a reward service.
            with contextlib.suppress(InputError):
                scorers.append(Shape.of(load_config(name), has_logits=False))
        colocated = {f.name: Shape.of(load_config(f.model)) for f in config.colocated_models}
        return cls(config, step, roles, shapes, scorers, colocated)

    @property
    def frozen(self) -> list[Shape]:
        """Returns the models that a reward replica holds."""
        roles = [r for r in ("reference", "teacher") if not getattr(self.config.services, r)]
        return [*self.scorers, *(self.shapes[role] for role in roles if role in self.shapes)]

    @cached_property
    def adapters(self) -> dict[str, AdapterSize]:
        """Returns the size of each role's adapter, which is 0 for a model without one."""
        model = self.config.model
        return {
            role: AdapterSize.of(getattr(model, role, None) or model.name, model, shape)
            for role, shape in self.shapes.items()
        }

    def precision(self, hardware: Hardware) -> str:
        """Returns `model.precision`, with `auto` resolved for this hardware."""
        if self.config.model.precision != "auto":
            return self.config.model.precision
        if not hardware.cuda:
            return "float32"
        return "bfloat16" if hardware.bfloat16 else self.precision_without_bfloat16

    @property
    def precision_without_bfloat16(self) -> str:
        """float16 is several times as fast as float32, but does not suit every run."""
        shapes = [*self.shapes.values(), *self.scorers, *self.colocated_models.values()]
        overflows = any(overflows_float16(shape.whole_config) for shape in shapes)
        four_bit = self.config.model.four_bit or any(shape.four_bit for shape in shapes)
        unsupported = four_bit or self.config.train.tensor_parallel > 1
        return "float32" if overflows or unsupported else "float16"

    @property
    def trains(self) -> bool:
        return "trainer" in self.roles

    @property
    def sync_obstacle(self) -> str:
        """Returns why vLLM could not take the policy's updates, or nothing if it could."""
        stored = stored_format(self.shapes["rollout"].whole_config)
        if stored and self.trains and not self.config.model.has_adapter:
            return f"vLLM would keep the weights as {stored}, and could not take the trained ones"
        return ""

    def vllm_obstacle(self, hardware: Hardware) -> str:
        """Returns why a replica would sample with the `torch` engine, or nothing if with vLLM."""
        if self.config.rollout.engine == "torch":
            return "rollout.engine is torch"
        if obstacle := self.sync_obstacle:
            return obstacle
        model, sees = self.config.model, self.config.data.has_images
        saved = adapter_of(model.name)
        if obstacle := adapter_obstacle(
            saved, model.lora_targets, model.lora_whole_modules, sees=sees
        ):
            return obstacle
        return model_obstacle(
            self.shapes["rollout"].whole_config,
            self.precision(hardware),
            cuda=hardware.cuda,
            adapter=self.config.model.has_adapter,
            four_bit=self.config.model.four_bit,
            new_tokens=bool(self.config.tokens.new),
            trained_tokens=bool(self.config.tokens.trained),
        ) or ("" if hardware.vllm else NOT_INSTALLED)
