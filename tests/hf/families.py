"""Whole families of architectures, built as scripts/list_architectures.py builds them."""

import functools

import pytest
from transformers import CONFIG_MAPPING

from scripts.lib.tiny_models import tiny_config, tiny_model
from tests.helpers import DEVICE


@functools.lru_cache(maxsize=4)
def member(name, attention="eager", **changes):
    if name not in CONFIG_MAPPING:
        pytest.skip("this release of transformers does not have it")
    return tiny_model(tiny_config(name, **changes), attention=attention).to(DEVICE)
