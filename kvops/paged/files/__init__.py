"""Files of prefixes: their container, what they say of a cache, and saving and loading its pages."""
