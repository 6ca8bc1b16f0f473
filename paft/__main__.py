from paft.cli.main import main

main()
