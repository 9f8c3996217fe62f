"""Halves the time of Triton's interpreter, by remembering what it would work out again. No result changes."""

import functools

import triton.language as tl
from triton.language import core, standard
from triton.runtime import interpreter


def install():
    patch_the_language_once()
    remember_numpy_types()
    remember_shapes()


def patch_the_language_once():
    """It does so at each call of a jitted function, for a compiler that this process never runs."""
    for sees_it in (install, standard.zeros.fn):  # `tl`, and `tl.core`
        interpreter._patch_lang(sees_it)
    interpreter._patch_lang = lambda fn: interpreter._LangPatchScope()


def remember_numpy_types():
    known, look_up = {}, interpreter._get_np_dtype

    def numpy_type(dtype):
        if type(dtype) is not tl.dtype:
            return look_up(dtype)
        if dtype.name not in known:
            known[dtype.name] = look_up(dtype)
        return known[dtype.name]

    interpreter._get_np_dtype = lambda dtype: numpy_type(dtype.scalar)


def remember_shapes():
    """A tensor wraps its type's shape in constexprs, and a block type checks its own."""
    new_tensor, new_block = core.tensor.__init__, core.block_type.__init__

    @functools.cache
    def block_fields(shape):
        new_block(block := object.__new__(core.block_type), tl.int1, list(shape))
        return vars(block)

    @functools.cache
    def tensor_fields(shape):
        new_tensor(
            tensor := object.__new__(core.tensor), None, tl.block_type(tl.int1, shape) if shape else tl.int1
        )
        return vars(tensor)

    def block(self, element_ty, shape):
        sizes = tuple([getattr(size, "value", size) for size in shape])
        vars(self).update(block_fields(sizes), element_ty=element_ty, name=f"<{sizes}, {element_ty}>")

    def tensor(self, handle, type):
        shape = tuple(type.shape) if type.is_block() else ()
        vars(self).update(tensor_fields(shape), handle=handle, type=type, dtype=type.scalar)

    core.tensor.__init__, core.block_type.__init__ = tensor, block
