"""Python objects between two ranks, in order, over gloo."""

import pickle
from datetime import timedelta
from typing import Any

import torch

from graphswitch.eager.collectives import waiting_for

_FRAME, _LENGTH = 4096, 8  # in bytes. Most messages fit in the first frame, and so take one transfer.
_TAG = 1  # the collectives have 0


class Channel:
    """One thread may send while another receives. Both raise RankFailure if the peer is dead or silent."""

    def __init__(self, group: Any, peer: int, timeout: float) -> None:
        self._group, self._peer, self._timeout = group, peer, timedelta(seconds=timeout)

    def send(self, message: object) -> None:
        body = pickle.dumps(message)
        data = memoryview(bytearray(len(body).to_bytes(_LENGTH) + body).ljust(_FRAME))
        self._transfer(self._group.send, data[:_FRAME])
        self._transfer(self._group.send, data[_FRAME:])

    def receive(self) -> Any:
        first = bytearray(_FRAME)
        self._transfer(self._group.recv, first)
        rest = bytearray(max(_LENGTH + int.from_bytes(first[:_LENGTH]) - _FRAME, 0))
        self._transfer(self._group.recv, rest)
        return pickle.loads(first[_LENGTH:] + rest)

    def _transfer(self, start: Any, data: bytearray | memoryview) -> None:
        if len(data):
            with waiting_for(self._group, self._peer):
                start([torch.frombuffer(data, dtype=torch.uint8)], self._peer, _TAG).wait(self._timeout)
