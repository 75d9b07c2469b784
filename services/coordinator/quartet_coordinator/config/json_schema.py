"""The config's JSON schema, for editors."""

from typing import Any

from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.settings.schema import Config


def json_schema() -> dict[str, Any]:
    """Returns the schema. No key is required, since `extends` or a stage may supply it."""
    schema = Config.model_json_schema()
    for table in (schema, *schema["$defs"].values()):
        table.pop("required", None)
    keys = schema["properties"]
    keys["algorithm"]["enum"] = list(ALGORITHMS)
    keys["extends"] = {"type": "string", "description": "Another config to start from."}
    keys["stages"] = {"type": "object", "additionalProperties": {"$ref": "#"}}
    return schema
