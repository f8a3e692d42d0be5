"""A shipped recipe may improve. It remembers what it was, so that a run that began with that keeps it."""

import copy
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from transformer.config.loading import override
from transformer.config.schema import Config


def revise(earlier: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    config = with_values(earlier, changes)
    with config.unlocked():
        config.revisions = [(key, earlier[key], config[key]) for key in changes]
    return config


def earlier_values(asked: ConfigDict, run: Config) -> dict[str, Any]:
    """What undoes the revisions, if the run is nearer to the earlier recipe. A key that the user has changed stays."""
    untouched = [(key, old, new) for key, old, new in asked.get("revisions", ()) if asked[key] == new]
    values = run.flat()
    earlier = {key: old for key, old, _ in untouched if values[key] == old}
    return earlier if len(earlier) > sum(values[key] == new for key, _, new in untouched) else {}


def with_values(config: ConfigDict, values: Mapping[str, Any]) -> ConfigDict:
    config = copy.deepcopy(config)
    override(config, values)
    return config
