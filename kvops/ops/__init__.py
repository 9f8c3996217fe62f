"""The host side of the kernels: each operation checks its arguments, plans a launch, and runs it.

There is a folder for each family of operations, as in `kvops.kernels`. A *plan* is all that depends only on a
call's shapes, strides and dtypes; plans are cached, so a repeated call only launches. The families share:

- checks.py: argument checks and the lists of dtypes.
- library.py: registering `torch.ops.kvops` operators, and deciding when a call may bypass the dispatcher.
- overlap.py: whether two strided views share memory.
- forward_only.py: results whose backward pass raises.
- handles.py: passing a cache to an operator under torch.compile.
- codec.py, codec_reference.py: the 8-bit formats of keys and values.
"""
