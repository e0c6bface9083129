"""Calls from a user's server to the service, under the token that the Hub gave the server."""

from __future__ import annotations

import json
import os
from urllib.parse import urlencode, urljoin

from tornado.httpclient import HTTPClientError
from tornado.simple_httpclient import SimpleAsyncHTTPClient

from ...model import GoneError, RefusedError
from ..messages import Answer, Ask, Message, News, Report

TIMEOUT_SECONDS = 10
GOODBYE_TIMEOUT_SECONDS = 1


class UnavailableError(RefusedError):
    def __init__(self, detail: str) -> None:
        super().__init__("hub_unavailable", f"The Hub's GPU service is not available: {detail}")


class Connection:
    def __init__(self, service_url: str) -> None:
        self._api_url = urljoin(service_url.rstrip("/") + "/", "api/v1/")
        self._headers = {"Authorization": f"token {os.environ.get('JUPYTERHUB_API_TOKEN', '')}"}
        # Its own, so that a slow service cannot fill the queue of the server's shared client.
        self._client = SimpleAsyncHTTPClient(force_instance=True)

    async def report(self, report: Report) -> News:
        return News.model_validate_json(await self._call("POST", "report", report))

    async def ask(self, ask: Ask) -> None:
        await self._call("POST", "requests", ask)

    async def answer(self, request_id: str, answer: Answer) -> None:
        await self._call("POST", f"requests/{request_id}", answer)

    async def withdraw(self, server: str) -> None:
        path = f"report?{urlencode({'server': server})}"
        await self._call("DELETE", path, patience=GOODBYE_TIMEOUT_SECONDS)

    def close(self) -> None:
        self._client.close()

    async def _call(
        self,
        method: str,
        path: str,
        message: Message | None = None,
        patience: float = TIMEOUT_SECONDS,
    ) -> bytes:
        try:
            response = await self._client.fetch(
                self._api_url + path,
                method=method,
                body=None if message is None else message.model_dump_json(),
                headers={**self._headers, "Content-Type": "application/json"},
                request_timeout=patience,
                follow_redirects=False,
                raise_error=False,
            )
        except (OSError, HTTPClientError) as error:
            raise UnavailableError(str(error)) from error
        if response.code < 300:
            return response.body
        # Anything but JSON comes from a proxy on the way.
        if not response.headers.get("Content-Type", "").startswith("application/json"):
            raise UnavailableError(f"{response.code} {response.reason}")
        problem = json.loads(response.body)
        if response.code == 404:
            raise GoneError(problem["message"])
        if problem.get("reason"):
            raise RefusedError(problem["reason"], problem["message"])
        raise UnavailableError(problem["message"])
