"""The public operations: each checks its arguments, plans, and runs on its device's back end."""
