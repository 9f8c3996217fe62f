"""The forwards that a twin runs in place of its modules' own, and the probes that admit them.

A twin is a second module tree on the user's weights (see runner/twin.py). methods.py collects all the
replacements for a model. Each other file says which modules it replaces, and on what evidence.
"""
