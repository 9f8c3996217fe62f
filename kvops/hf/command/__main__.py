from kvops.hf.command.main import main

main()
