"""The base class and the value types of a config's tables."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

Count = Annotated[int, Field(ge=1, lt=2**31)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Temperature = Annotated[float, Field(ge=0.01)]
Text = Annotated[str, Field(min_length=1)]
Gpus = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]
Auto = Literal["auto"]


def _greedy_or_warm(value: float) -> float:
    if 0 < value < 0.01:
        raise ValueError("it should be 0, or at least 0.01")
    return value


TemperatureOrGreedy = Annotated[Amount, AfterValidator(_greedy_or_warm)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )
