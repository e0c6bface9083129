"""Serve the routes where JupyterHub expects them."""

from __future__ import annotations

import asyncio
import gc
import logging
import secrets
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from jupyterhub.services.auth import HubOAuth, HubOAuthCallbackHandler
from tornado import web

from ..messages import MAX_BODY_BYTES
from .exchange import Exchange
from .handlers import AnswerHandler, AskHandler, MetricsHandler, ReportHandler
from .pages import AdminHandler, HomeHandler, RoomHandler

EXPIRY_INTERVAL_SECONDS = 2

log = logging.getLogger(__name__)

_ROUTES = {
    "?": HomeHandler,
    "room": RoomHandler,
    "admin": AdminHandler,
    "metrics": MetricsHandler,
    "api/v1/report": ReportHandler,
    "api/v1/requests": AskHandler,
    "api/v1/requests/([0-9a-f]+)": AnswerHandler,
}


async def serve(exchange: Exchange, url: str, ip: str | None) -> None:
    prefix = HubOAuth.instance().base_url
    routes: list[Any] = [
        (prefix + path, handler, {"exchange": exchange}) for path, handler in _ROUTES.items()
    ]
    application = web.Application(
        [*routes, (prefix + "oauth_callback", HubOAuthCallbackHandler)],
        static_path=Path(__file__).with_name("static"),
        static_url_prefix=prefix + "static/",
        # A restart costs browsers only a silent trip through the Hub's OAuth.
        cookie_secret=secrets.token_bytes(),
        xsrf_cookies=True,
        log_function=_log_failure,
    )
    address = urlsplit(url)
    application.listen(
        address.port or 80,
        address.hostname if ip is None else ip,
        max_body_size=MAX_BODY_BYTES,
        xheaders=True,
    )
    # Reports keep the collector busy, and JupyterHub's imports would double each of its pauses.
    gc.freeze()
    log.info("Serving %s", url)
    while True:
        await asyncio.sleep(EXPIRY_INTERVAL_SECONDS)
        exchange.expire()


def _log_failure(handler: web.RequestHandler) -> None:
    """Successful reports would fill the Hub's log, and a query may hold an OAuth code."""
    if (status := handler.get_status()) >= 400 and status != 429:
        log.warning("%d %s %s", status, handler.request.method, handler.request.path)
