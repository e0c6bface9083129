"""``jupyter gpu-guard hub``"""

from __future__ import annotations

import asyncio
import logging
import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import click

from .options import SIZE


@click.command()
@click.option("--ip", help="The address to listen on, when it is not that of the service's URL.")
@click.option(
    "--budget",
    type=SIZE,
    help="An advisory limit on each user's GPU memory.",
)
@click.option("--anonymize-users", is_flag=True, help="Hide users' names from each other.")
@click.option(
    "--requests-file",
    type=click.Path(dir_okay=False, path_type=Path),
    default="gpu-guard-requests.json",
    show_default=True,
    help="Where requests for memory outlive a restart.",
)
def hub(ip: str | None, budget: int | None, anonymize_users: bool, requests_file: Path) -> None:
    """Run the JupyterHub service.

    JupyterHub starts it, once jupyterhub_config.py ends with:

    \b
        from jupyter_gpu_guard.hub import add_service
        add_service(c)
    """
    url = os.environ.get("JUPYTERHUB_SERVICE_URL")
    if not url or "JUPYTERHUB_SERVICE_NAME" not in os.environ:
        raise click.UsageError("This command runs only as a service of JupyterHub.")
    if not find_spec("jupyterhub"):
        raise click.ClickException("The service needs JupyterHub 5 or later in its environment.")

    # Imported late, because every other command works without JupyterHub.
    from ..hub.service.app import serve
    from ..hub.service.exchange import Exchange
    from ..hub.service.ledger import Ledger
    from ..hub.service.mailbox import Mailbox

    logging.basicConfig(
        level=logging.INFO, format="[%(levelname).1s %(asctime)s gpu-guard] %(message)s"
    )
    exchange = Exchange(Ledger(), Mailbox(requests_file), budget, anonymize_users)
    with suppress(KeyboardInterrupt):  # How JupyterHub stops its services.
        asyncio.run(serve(exchange, url, ip))
