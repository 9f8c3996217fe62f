"""What kvops.hf means by a model: the alias in its annotations, and the base of the stand-ins for one."""

from typing import Any, TypeAlias

from transformers import PreTrainedModel

# What a user passes as `model`: a `PreTrainedModel`, or a PEFT or `torch.compile` wrapper that delegates to
# one. Code that has unwrapped it says `PreTrainedModel`. PEFT is optional, so no union can name it.
UserModel: TypeAlias = PreTrainedModel


class ModelProxy:
    """Takes a model's place in a generation loop. An attribute that the proxy lacks comes from `model`."""

    def __init__(self, model: UserModel) -> None:
        self.model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["model"], name)
