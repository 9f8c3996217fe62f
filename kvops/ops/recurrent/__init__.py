"""The recurrent layers of hybrid models: the causal convolution, the gated delta rule and Mamba 2's scan.

- recurrent.py: `Convolution` and `Scan`, which hold one layer's inputs and launch its kernels.
- reference.py: the same in plain torch, a sequence at a time.
"""
