import itertools
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest

from fusefleet.client import Client
from tests.api.harness import PATIENCE_S

_numbers = itertools.count()


@pytest.fixture
def new_user():
    """Makes a user on a coordinator, with a client and a plain connection of their own."""
    with ExitStack() as held:

        def make(server, role="member", name=None):
            user = server.client.create_user(name or f"user{next(_numbers)}", role)
            headers = {"Authorization": f"Bearer {user.token}"}
            http = httpx.Client(base_url=server.url, headers=headers, timeout=PATIENCE_S, trust_env=False)
            client = held.enter_context(Client(server.url, user.token))
            return SimpleNamespace(name=user.name, token=user.token, client=client, http=held.enter_context(http))

        yield make
