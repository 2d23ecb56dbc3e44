from tac_opt.cli import main

main()
