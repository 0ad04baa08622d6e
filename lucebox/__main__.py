from lucebox.cli.main import main

main()
