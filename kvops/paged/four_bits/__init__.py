"""A cache in 4 bits. Each layer without a window has two pools: exact pages, and rounded ones.

Tokens are appended to exact pages. Between steps a sequence keeps at most three of them: its first page,
which holds the attention sinks, and its last two. A step rounds the pages that it leaves behind, and its own
attention still reads them exactly. Attention over the two pools is merged as over a shared prefix.
"""
