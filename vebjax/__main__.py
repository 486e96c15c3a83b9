from vebjax.cli.app import main

main()
