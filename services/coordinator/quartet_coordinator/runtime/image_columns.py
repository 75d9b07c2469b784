"""Finding the column with a data set's images, under the names that TRL and verl give it."""

import itertools

from quartet.images import image_token_of
from quartet.pretrained import load_config
from quartet_coordinator.algorithms import ALGORITHMS
from quartet_coordinator.config.checks import check_config
from quartet_coordinator.data.rows import read_rows
from quartet_coordinator.settings.data import DatasetConfig
from quartet_coordinator.settings.schema import Config

# An image further down is an error that names the setting.
_SEARCHED_ROWS = 256


def _images_key(source: DatasetConfig) -> str | None:
    if source.images_key or not source.train:
        return source.images_key
    rows = read_rows(source.train, source.split, source)
    for row in itertools.islice(rows, min(_SEARCHED_ROWS, source.rows or _SEARCHED_ROWS)):
        for key in ("images", "image"):
            if row.peek(key) not in (None, "", [], [None]):
                return key
    return None


def with_image_columns(config: Config) -> Config:
    """Sets each data set's `images_key`, if the model takes images and the data has some."""
    if image_token_of(load_config(config.model.name)) is None:
        return config
    first, *others = map(_images_key, config.data.sources)
    pairs = zip(config.data.blend, others, strict=True)
    blend = [source.model_copy(update={"images_key": key}) for source, key in pairs]
    config = config.changed(data={"images_key": first, "blend": blend})
    check_config(config, ALGORITHMS[config.algorithm], "train")
    return config
