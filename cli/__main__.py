from fusefleet.cli.main import main

main()
