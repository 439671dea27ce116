"""Runs a command or a hook inside the test's own process, which takes a fraction of the time that a new one does.

Only `sh tests/run` asks for this, with --in-process. With --all, and for a test marked `processes`, each is a process.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from unittest import mock

import vardemem

WANTED = False  # conftest.py sets it for each test


def is_possible():
    """A test that uses threads wants its commands to run at the same time."""
    return WANTED and threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def surroundings(argv, folder, env):
    """What a process would get from its parent, and the signal handlers that a command may change."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    old_folder = os.getcwd()
    try:
        with mock.patch.dict(os.environ, env, clear=True), mock.patch.object(sys, "argv", argv):
            os.chdir(folder)
            time.tzset()
            yield
    finally:
        os.chdir(old_folder)
        time.tzset()
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def redirected(name, number, content=b""):
    """One of the standard streams as a temporary file, both in `sys` and by its number."""
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(content)
        file.seek(0)
        original = os.dup(number)
        os.dup2(file.fileno(), number)
        try:
            with open(number, "w" if number else "r", encoding="utf-8", closefd=False) as stream:
                with mock.patch.object(sys, name, stream):
                    yield file
        finally:
            os.dup2(original, number)
            os.close(original)


def run(argv, folder, env, input):
    """Like `subprocess.run` with its output captured. The first of `argv` is the path of a `vardemem` command."""
    with surroundings(argv, folder, env), redirected("stdin", 0, input):
        with redirected("stdout", 1) as out, redirected("stderr", 2) as err:
            try:
                status = vardemem.main(argv[1:])
            except SystemExit as stop:  # after --help
                status = stop.code
            sys.stdout.flush()
            sys.stderr.flush()
            out.seek(0)
            err.seek(0)
            return subprocess.CompletedProcess(argv, status, out.read(), err.read())
