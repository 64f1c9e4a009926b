"""One barrier worker's connections to the others, and the exchanges that training needs of them."""

import socket
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sparkopt.comm.collectives import AllReduce, Keyed, between
from sparkopt.comm.compression import Codec
from sparkopt.comm.gloo import Gloo
from sparkopt.comm.hosts import AcrossHosts, share_memory
from sparkopt.comm.nccl import Nccl
from sparkopt.comm.process_groups import exchange_objects, keyed_sums, shared_sums
from sparkopt.comm.shared_memory import SharedMemory
from sparkopt.comm.transport import Hosts, Transport
from sparkopt.devices.gpus import is_out_of_memory
from sparkopt.devices.transfers import to_device, to_host
from sparkopt.errors import ClusterError

_RENDEZVOUS = timedelta(seconds=120)
_NEVER = timedelta(days=7)  # the driver decides when a run has hung


class PeerLost(Exception):
    """An exchange failed, almost always because of a fault in another worker."""


@contextmanager
def _exchange() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ConnectionError) as error:
        # A GPU reports an earlier kernel's fault wherever the host next waits for it.
        if is_out_of_memory(error) or "CUDA error" in str(error):
            raise
        raise PeerLost(str(error)) from None


class Group:
    """A `Transport` for tensors on any device, which also exchanges objects.

    gloo carries everything, until NCCL or shared memory is added for the dense vectors. Memory
    that all the workers share carries the objects of a round too.
    """

    def __init__(
        self,
        rank: int,
        size: int,
        address: str,
        store_at: tuple[str, int],
        store_socket: socket.socket | None,
        device: torch.device,
    ) -> None:
        """Rank 0 serves the store on `store_socket`, since it would listen on every interface."""
        self.rank, self.size, self._address, self.device = rank, size, address, device
        self._nccl: Nccl | None = None
        self._shared: SharedMemory | None = None
        try:
            self._store = dist.TCPStore(
                *store_at,
                size,
                is_master=rank == 0,
                timeout=_RENDEZVOUS,
                wait_for_workers=False,
                master_listen_fd=store_socket.detach() if store_socket else None,
                use_libuv=False,
            )
            self._gloo = Gloo(self._store, rank, [[r] for r in range(size)], address, _NEVER)
        except RuntimeError as error:
            raise ClusterError(
                "The workers cannot connect to each other; let executors reach any port of one "
                f'another, or use engine="rdd".\n{error}'
            ) from None
        self._dense: Transport = self._gloo
        self._objects = self._gloo.backend

    def add_nccl(self, encodes: bool) -> None:
        """On the current GPU. It may wait for ever, so the caller keeps a deadline."""
        try:
            self._nccl = Nccl(self._store, self.rank, self.size, self._address, _NEVER, encodes)
            self._dense = self._nccl
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise nccl_failed(str(error)) from None

    @_exchange()
    def add_shared_memory(self, hosts: Hosts, secret: bytes) -> dict[int, str]:
        """Gives the reason for each worker that stays on gloo although it has neighbours."""
        self._shared, obstacles = share_memory(self.rank, hosts, secret, self.all_gather_objects)
        hosts = [host for host in hosts if host[0] not in obstacles] + [[r] for r in obstacles]
        index = next(index for index, host in enumerate(hosts) if self.rank in host)
        if self._shared is not None and len(hosts) == 1:
            self._dense = self._objects = self._shared
        elif len(hosts) < self.size:
            network, store = None, dist.PrefixStore("hosts", self._store)
            if self.rank == hosts[index][0]:
                self._dense = network = Gloo(store, index, hosts, self._address, _NEVER)
            if self._shared is not None:
                self._dense = AcrossHosts(hosts[index], self._shared, network)
        return obstacles

    @property
    def uses_network(self) -> bool:
        """Sums in shared memory are all the processor's work, and have no wait to hide."""
        return self.size > 1 and self._dense is not self._shared

    def close(self) -> None:
        """Close the sockets, which also wakes the workers that wait for this one."""
        if (added := self._nccl or self._shared) is not None:
            added.close()
        # In torch 2.3 the destructor holds the GIL, which gloo's threads need to finish their work.
        time.sleep(0.02)
        del self._nccl, self._shared, self._dense, self._objects, self._gloo, self._store

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> None:
        self._carry(self._dense.all_reduce, tensor, op)

    def reduce_scatter(self, message: Tensor, cut: Sequence[slice]) -> None:
        self._carry(self._dense.reduce_scatter, message, cut)

    def all_gather(self, flat: Tensor, cut: Sequence[slice]) -> None:
        self._carry(self._dense.all_gather, flat[: cut[-1].stop], cut)

    def sum_encoded(
        self, vector: Tensor, cut: Sequence[slice], codec: Codec, remainder: Tensor | None = None
    ) -> None:
        """Sum each slice at its owner. `remainder` is overwritten with what rounding left out.

        Each worker sends its own term. To round a host's sum would make the model depend on which
        workers share a host, and that changes in a recovery.
        """
        with self._reachable(vector, remainder) as (values, left_out):
            (self._nccl or self._gloo).sum_encoded(values, cut, codec, left_out)

    def all_gather_parts(self, local: Tensor, lengths: Sequence[int]) -> Sequence[Tensor]:
        """Every worker's vector, given the length of each."""
        parts = (flat := local.new_empty(sum(lengths))).split(list(lengths))
        parts[self.rank].copy_(local)
        self.all_gather(flat, between([0, *accumulate(lengths)]))
        return parts

    @_exchange()
    def all_reduce_on_host(self, tensor: Tensor) -> None:
        """Never by NCCL, so it does not wait for a GPU."""
        if self.size > 1:
            (self._dense if self._nccl is None else self._gloo).all_reduce(tensor)

    def anyone(self, flag: bool) -> bool:
        self.all_reduce_on_host(count := torch.tensor([float(flag)], device="cpu"))
        return bool(count)

    def sums_and_maxima(self, tables: AllReduce) -> AllReduce:
        sums, maxima = (table.contiguous() for table in tables)
        for table, op in ((sums, dist.ReduceOp.SUM), (maxima, dist.ReduceOp.MAX)):
            if table.numel():
                self.all_reduce(table, op)
        return AllReduce(sums, maxima)

    @_exchange()
    def keyed_sums(self, messages: Keyed, route: Callable[[Any], Iterable[int]]) -> Keyed:
        if self.size == 1:
            return {key: term for key, term in messages.items() if 0 in route(key)}
        return to_device(keyed_sums(self._objects, to_host(messages), route, "cpu"), self.device)

    @_exchange()
    def shared_sums(self, messages: Keyed) -> Keyed:
        """They stay on the host."""
        return shared_sums(self._objects, to_host(messages), "cpu")

    @_exchange()
    def all_to_all(self, objects: Sequence[Any]) -> list[Any]:
        """Send one object to each worker, and give the one from each, by rank.

        The user's code makes these calls. On gloo, one that has no match cannot meet a sum.
        """
        return exchange_objects(self._gloo.backend, objects, "cpu")

    @_exchange()
    def all_gather_objects(self, local: Any) -> list[Any]:
        return exchange_objects(self._objects, [to_host(local)] * self.size, "cpu")

    def _carry(self, collective: Callable[[Tensor, Any], None], tensor: Tensor, how: Any) -> None:
        if self.size > 1 or self._nccl is not None:
            with self._reachable(tensor) as (reachable,):
                collective(reachable, how)

    @contextmanager
    def _reachable(self, *tensors: Any) -> Iterator[Sequence[Any]]:
        """Only NCCL takes tensors on a device. The others get copies, whose changes go back."""
        with _exchange():
            stay = tensors[0].is_cpu or self._nccl is not None or self.size == 1
            copies = tensors if stay else to_host(tensors)
            yield copies
            for tensor, copy in zip(tensors, copies, strict=True):
                if copy is not tensor:
                    tensor.copy_(copy, non_blocking=True)


def nccl_failed(how: str) -> ClusterError:
    return ClusterError(
        "NCCL cannot connect the workers; set spark.executorEnv.NCCL_SOCKET_IFNAME to the "
        f'interface on which they reach each other, or pass backend="gloo".\n{how}'
    )
