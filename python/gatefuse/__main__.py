from gatefuse._cli import main

main()
