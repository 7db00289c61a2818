from localmla.cli.main import main

main()
