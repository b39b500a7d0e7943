"""The command line. Commands import what they need themselves, so that `--help` is quick."""

from typing import Annotated, Any

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Run GPU work for remote clients."""


def _option(name: str, text: str) -> Any:
    return typer.Option(f"--{name}", help=f"{text} Or set AIOGPU_{name.upper()}.", show_default=False)


@app.command()
def serve(
    host: Annotated[str | None, _option("host", "The address to listen on; by default 127.0.0.1.")] = None,
    port: Annotated[int | None, _option("port", "By default 8000; 0 takes any that is free.")] = None,
    devices: Annotated[str | None, _option("devices", "Such as cuda:0,cuda:1 or cpu; by default every GPU.")] = None,
    module: Annotated[str | None, _option("app", "A module whose @aiogpu.function objects to serve.")] = None,
) -> None:
    """Serve REST and WebSocket clients. The token is AIOGPU_TOKEN, or is made and written to a file."""
    from pydantic import ValidationError

    from aiogpu import Error
    from aiogpu_service import server
    from aiogpu_service.settings import Settings

    given: dict[str, Any] = {"host": host, "port": port, "devices": devices, "app": module}
    try:
        server.run(Settings(**{name: value for name, value in given.items() if value is not None}))
    except ValidationError as error:
        for each in error.errors():
            typer.echo(f"aiogpu: AIOGPU_{str(each['loc'][0]).upper()}: {each['msg']}", err=True)
        raise typer.Exit(2) from None
    except Error as error:
        typer.echo(f"aiogpu: {error}", err=True)
        raise typer.Exit(1) from None
