from moe_plugin.cli import app

app(prog_name="moe-plugin")
