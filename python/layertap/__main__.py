from layertap.cli.main import main

main()
