"""kvops for transformers models. Importing this registers `attn_implementation="kvops"`."""

try:
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError(
        'kvops.hf needs transformers: pip install "transformers>=5.17", or install kvops with its `hf` extra'
    ) from error

from kvops.hf.api.batch import generate_as_completed, generate_batch
from kvops.hf.api.engine import Engine
from kvops.hf.api.explain import explain
from kvops.hf.api.generate import generate
from kvops.hf.api.replayable import replayable
from kvops.hf.api.score import score
from kvops.hf.cache import Cache
from kvops.hf.engine.pages import PagedCache
from kvops.hf.layers.attention import register
from kvops.hf.patching import disable, enable
from kvops.hf.route.warning import FallbackWarning

__all__ = [
    "Cache",
    "Engine",
    "FallbackWarning",
    "PagedCache",
    "disable",
    "enable",
    "explain",
    "generate",
    "generate_as_completed",
    "generate_batch",
    "replayable",
    "score",
]

register()
