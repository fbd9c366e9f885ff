from warmslot.cli import app

app(prog_name="warmslot")
