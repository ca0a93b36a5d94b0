"""`python -m coldstart_dgl`, which is how torchrun starts the command."""

from coldstart_dgl.cli import main

main(prog_name="coldstart-dgl")
