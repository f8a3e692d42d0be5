from transformer.cli.main import main

main()
