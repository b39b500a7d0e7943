from aiogpu_service.cli import app

app(prog_name="aiogpu")
