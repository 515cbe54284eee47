from rldiag.cli import main

main(prog_name="rldiag")
