"""The `Dialect` through which Quartet takes reward files, agent files and checkpoints."""

import sys
import types
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

from quartet.dialects import Dialect
from quartet_openrlhf.agent_files import as_environment
from quartet_openrlhf.reward_files import as_scorer
from quartet_openrlhf.settings import SETTINGS
from quartet_openrlhf.stand_in import agent, helpers


class OpenRLHF(Dialect):
    name = "OpenRLHF"

    def settings(self) -> Mapping[str, str]:
        return SETTINGS

    def before_import(self) -> None:
        if "openrlhf" in sys.modules or find_spec("openrlhf"):
            return
        root = types.ModuleType("openrlhf")
        vars(root).update(utils=helpers, __path__=[])
        vars(helpers).update(agent=agent, math_utils=helpers, logging_utils=helpers, __path__=[])
        sys.modules.update(
            {"openrlhf": root, "openrlhf.utils": helpers, "openrlhf.utils.agent": agent}
        )
        sys.modules.update(
            {f"openrlhf.utils.{part}_utils": helpers for part in ("math", "logging")}
        )

    def function(self, loaded: Callable[..., Any], name: str) -> Callable[..., Any]:
        if name == "AgentExecutor" and isinstance(loaded, type):
            return as_environment(loaded)
        return as_scorer(loaded) if name == "reward_func" else loaded

    def amend_config(self, config: Any) -> None:
        settings = vars(config)
        if not settings.keys() & {"normalize_reward", "value_head_prefix"}:
            return
        settings.pop("normalize_reward", None)
        # A checkpoint that does not name its head has `score` already, or is from before v0.5.3.
        config.stored_head = settings.pop("value_head_prefix", None) or "value_head"
        config.reward_offsets = [settings.pop("mean", 0.0)]
        config.reward_scales = [settings.pop("std", 1.0)]
        config.reads_policy_text = True
        config.num_labels, config.problem_type = 1, "regression"
        config.architectures = [
            type(config).__name__.replace("Config", "ForSequenceClassification")
        ]
