"""A model with code of its own. Each of its modules leaves a mark when a process imports it."""

import json
import os
from pathlib import Path

from tests.support.models import save_model

_MARK = """\
import os, pathlib
pathlib.Path({marks!r}, f"{{os.getpid()}}-{module}").touch()
"""
_MODULES = {
    "configuration_own": """
from transformers import AutoConfig, LlamaConfig

class OwnConfig(LlamaConfig):
    model_type = "own"

# Many published models do this, which makes the class known to later loads in the process.
AutoConfig.register("own", OwnConfig, exist_ok=True)
""",
    "layers_own": """
from torch import nn

class Squared(nn.Module):
    def forward(self, x):
        return x.relu().square()
""",
    "modeling_own": """
from transformers import AutoModel, LlamaForCausalLM, LlamaForSequenceClassification, LlamaModel
from .configuration_own import OwnConfig
from .layers_own import Squared

class OwnModel(LlamaModel):
    config_class = OwnConfig

class Own:
    def __init__(self, config):
        AutoModel.register(type(config), OwnModel, exist_ok=True)
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp.act_fn = Squared()

class OwnForCausalLM(Own, LlamaForCausalLM):
    config_class = OwnConfig

class OwnForSequenceClassification(Own, LlamaForSequenceClassification):
    config_class = OwnConfig
""",
    "tokenization_own": """
from transformers import PreTrainedTokenizerFast

class OwnTokenizer(PreTrainedTokenizerFast):
    pass
""",
}
CODE_FILES = {f"{module}.py" for module in _MODULES}


def _update(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def save_own_model(folder, marks, **changes):
    """It is a Llama with another activation, so transformers' own class gives other outputs."""
    folder = Path(save_model(folder, "llama", **changes))
    marks.mkdir(exist_ok=True)
    for module, source in _MODULES.items():
        mark = _MARK.format(marks=os.fspath(marks), module=module)
        (folder / f"{module}.py").write_text(mark + source)
    classes = {"AutoConfig": "configuration_own.OwnConfig"}
    for task in ("CausalLM", "SequenceClassification"):
        classes[f"AutoModelFor{task}"] = f"modeling_own.OwnFor{task}"
    own = {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": classes}
    _update(folder / "config.json", **own)
    tokenizer = {"AutoTokenizer": [None, "tokenization_own.OwnTokenizer"]}
    _update(folder / "tokenizer_config.json", tokenizer_class="OwnTokenizer", auto_map=tokenizer)
    return str(folder)


def importers(marks):
    """Returns the ids of the processes that have imported any of the modules."""
    return {int(mark.name.partition("-")[0]) for mark in marks.iterdir()}
