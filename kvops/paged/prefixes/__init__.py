"""The prefix cache: one trie of pages, whose nodes lie on the device, or on the host as a second level."""
