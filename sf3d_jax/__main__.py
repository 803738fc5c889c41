from sf3d_jax.cli.main import app

app(prog_name="sf3d")
