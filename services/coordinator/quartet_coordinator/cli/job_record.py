"""`job.json`: what a batch job was begun with, and whether a command may continue it."""

import json
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError

from quartet.errors import InputError
from quartet.files import write_durably
from quartet.model_files import fingerprint, sampled_fingerprint
from quartet.pretrained import pin_revision
from quartet.url_secrets import without_secrets
from quartet_coordinator.settings.schema import Config
from quartet_coordinator.storage.code import CodeDigests, code_digests
from quartet_coordinator.storage.folder import differences

_FILE = "job.json"
_DIGITS = 12


class CodeChange(BaseModel, frozen=True):
    after_row: int
    files: list[str]


class JobRecord(BaseModel, frozen=True, extra="allow", validate_by_name=True):
    """The extra fields are the tables of the job's config."""

    data_fingerprint: str = Field(alias="the data")
    model_fingerprint: str = Field(alias="the model")  # It is set for a folder.
    temperature: float | str
    commit: str = ""  # It is set for a hub model.
    template_date: datetime | None = None
    code: CodeDigests = {}
    changed_code: list[CodeChange] = []

    @classmethod
    def of(cls, config: Config, data_fingerprint: str) -> Self:
        model = Path(config.model.name)
        is_a_model = not config.rewards or config.rewards[0].model
        facts: dict[str, Any] = {
            "data_fingerprint": data_fingerprint[:_DIGITS],
            "model_fingerprint": fingerprint(model)[:_DIGITS] if model.is_dir() else "",
            "temperature": config.eval.temperature,
            "commit": pin_revision(config.model.name) if is_a_model else "",
            "template_date": config.template_date,
            "code": code_digests(config),
        }
        return cls(**without_secrets(config.model_dump(exclude={"run": {"dir"}})), **facts)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        try:
            return cls.model_validate_json((folder / _FILE).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValidationError) as error:
            raise InputError(f"cannot read {folder / _FILE}; choose another --out") from error

    def write(self, folder: Path) -> None:
        text = json.dumps(self.model_dump(mode="json", by_alias=True))
        write_durably(folder / _FILE, text.encode())

    @property
    def settings(self) -> Mapping[str, Any]:
        """Returns the config, with defaults for settings that are newer than the job."""
        tables = dict(self.model_extra or {})
        tables["run"] = {**tables.get("run", {}), "dir": "."}
        try:
            return Config.model_validate(tables).model_dump()
        except ValidationError as error:
            raise InputError(f"the job's {_FILE} is damaged, or needs a newer Quartet") from error

    def differences(self, now: Self) -> Iterator[str]:
        """Describes all but code that would make the remaining lines differ from the first."""
        yield from differences(self.settings, now.settings)
        yield from differences(self.temperature, now.temperature, "temperature")
        if self.data_fingerprint != now.data_fingerprint:
            yield "the data has changed"
        model = Path(now.settings["model"]["name"])
        if self.model_fingerprint not in (
            now.model_fingerprint,
            model.is_dir() and sampled_fingerprint(model, times=True)[:_DIGITS],
        ):
            yield "the model has changed"
