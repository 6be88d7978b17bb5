"""The real supervisor and the real worker loop, with threads in place of processes, so that a start takes no time."""

import os
import socket
import threading
from contextlib import suppress
from multiprocessing import Pipe

import omni_core as oc
from omni_core.sdk import ReplicaHandle, SupervisedExecutor, run_worker
from support.toy import ToyFamily, ToyPlugin

_plugins = {}  # by id: a family is pickled on its way to a worker, and must find its plugin again


class _Family(ToyFamily):
    def __reduce__(self):
        return _family_of, (id(self.plugin),)

    def serves(self, model):
        return True


def _family_of(key):
    return _Family(_plugins[key])


class ThreadExecutor(SupervisedExecutor):
    name = "threads"

    def launch(self, replica):
        plugin = self.spec.family.plugin
        pipes = [Pipe() for _ in range(self.depth + 1)]  # each is (reader, writer)
        sockets = [socket.socket(fileno=os.dup(reader.fileno())) for reader, _ in pipes]
        threads = []
        is_stuck = plugin.stuck_starts > 0
        plugin.stuck_starts -= is_stuck
        for index in range(0 if is_stuck else self.depth):
            arguments = (self.pickled_spec(index, 0), None, pipes[index][0], pipes[index + 1][1])
            threads.append(threading.Thread(target=run_worker, args=arguments, daemon=True))
            threads[-1].start()

        def kill():
            for one in sockets:
                with suppress(OSError):
                    one.shutdown(socket.SHUT_RDWR)

        def stop():
            kill()
            for thread in threads:
                thread.join()
            for one in sockets:
                one.close()
            for reader, writer in pipes[1:-1]:
                reader.close()
                writer.close()

        plugin.killers[replica] = kill
        return ReplicaHandle(pipes[0][1], pipes[-1][0], stop, lambda: None)


class SupervisedPlugin(ToyPlugin):
    def __init__(self, **options):
        super().__init__(**options)
        self.executor, self.killers, self.stuck_starts = ThreadExecutor, {}, 0
        _plugins[id(self)] = self

    @oc.hookimpl
    def omni_runners(self):
        return [_Family(self)]

    def open(self, model="toy", **settings):
        return oc.Omni(model, plugins=[self], platform="cpu", distributed_executor_backend="threads", **settings)

    def kill(self, replica=0):
        self.killers[replica]()
