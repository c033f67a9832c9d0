from anasyn.cli.app import main

main()
