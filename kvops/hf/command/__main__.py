"""`python -m kvops.hf.command` is kvops-generate, in the form that torchrun can launch."""

from kvops.hf.command.main import main

main()
