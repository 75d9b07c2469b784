import json
import tomllib
from pathlib import Path

import jsonschema
import pytest

from quartet.errors import InputError
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.cli.init import init
from quartet_coordinator.config.json_schema import json_schema
from quartet_coordinator.config.load import load_config
from quartet_coordinator.runtime.preflight import read_dataset

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ALGORITHMS)
def test_each_algorithm_gets_a_config_that_reads_its_rows(tmp_path, tiny, name):
    init(tmp_path, name)
    models = ["name", *(["teacher"] if ALGORITHMS[name].has_teacher else [])]
    config = load_config(
        tmp_path / "run.toml", [f"model.{key}={tiny(chat=True)}" for key in models]
    )
    dataset = read_dataset(config)
    assert (len(dataset.train), len(dataset.held_out)) == (64, 16)
    with pytest.raises(InputError, match="already has run"):
        init(tmp_path, name)


def test_the_schema_takes_every_example_and_no_misspelling():
    validator = jsonschema.Draft202012Validator(json.loads(json.dumps(json_schema())))
    for path in EXAMPLES.glob("*/*.toml"):
        validator.validate(tomllib.loads(path.read_text()))
    for wrong in ({"algorithm": "gpro"}, {"stages": {"a": {"train": {"step": 1}}}}):
        assert not validator.is_valid(wrong)
