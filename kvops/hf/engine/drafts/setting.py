"""The argument `drafts`, and the sources that each of its values stands for."""

from typing import Any, Literal, NamedTuple, Self

from transformers import PreTrainedModel

from kvops.hf.engine.drafts.lookup import Lookup
from kvops.hf.engine.drafts.source import Source
from kvops.hf.engine.drafts.sparse import SparseSelf
from kvops.hf.model import facts, internals

Setting = bool | Literal["lookup", "self"]


def check_setting(drafts: Any) -> None:
    if not (isinstance(drafts, bool) or (isinstance(drafts, str) and drafts in ("lookup", "self"))):
        raise ValueError(f'drafts is {drafts!r}: expected True, False, "lookup" or "self"')


class Sources(NamedTuple):
    """An engine's sources of drafts. They outlive its backends, with all that they have seen."""

    each: list[Source]
    insists: bool  # whether the user chose one, which then drafts even where that does not pay

    @classmethod
    def of(cls, model: PreTrainedModel, drafts: Setting) -> Self:
        check_setting(drafts)
        each = list[Source]()
        if drafts in (True, "lookup"):
            each.append(Lookup(facts.vocabulary_size(model)))
        if drafts in (True, "self") and not internals.is_recurrent(model):  # every pass reads its whole state
            each.append(SparseSelf(optional=drafts is True))
        return cls(each, isinstance(drafts, str))
