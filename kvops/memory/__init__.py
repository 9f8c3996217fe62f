"""Arrays that grow, in place where the device can map memory. Both caches lie in them."""
