"""A cache's pages in host memory: where each lies, and the copies that move them to and from the device."""
