"""What the annotations in kvops.hf mean by a model."""

from transformers import PreTrainedModel

# What a user passes as `model`: a `PreTrainedModel`, or a PEFT or `torch.compile` wrapper that delegates to
# one. Code that has unwrapped it says `PreTrainedModel`. PEFT is optional, so no union can name it.
UserModel = PreTrainedModel
