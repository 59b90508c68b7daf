from mucosa.cli import main

main()
