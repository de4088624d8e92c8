"""What the runs of earlier releases left unsaid.

Format 1 has the settings up to ``seed`` and the schema up to ``spacing``. The defaults of the
other fields are its meaning. Neither it nor an early format 2 has the network's arguments.
"""

import inspect
import json
from dataclasses import replace
from typing import Any

from ...models.registry import model_class
from ..scans.schema import Schema
from .networks import network_config, takes_widths
from .settings import Settings


def earlier_network_config(settings: Settings) -> dict[str, Any] | None:
    """A model then got the widths and the depth if it had such arguments. None if it is unknown."""
    try:
        model = model_class(settings.model)
    except ValueError:  # which building it will say
        return None
    if takes_widths(settings.model):
        return network_config(settings)
    usual = {"widths": settings.widths, "depths": settings.depth, "depth": settings.depth}
    accepted = inspect.signature(model).parameters
    shape = {name: value for name, value in usual.items() if name in accepted}
    return {**shape, **json.loads(settings.model_config)}


def with_training_units(schema: Schema, settings: Settings) -> Schema:
    """Only the settings held them."""
    return replace(schema, training_units=settings.units or schema.training_units)
