from hoifast.cli import main

main(prog_name="hoifast")
