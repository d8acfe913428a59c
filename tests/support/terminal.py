"""Runs the program on a pseudo-terminal."""

import contextlib
import os
import pty
import select
import subprocess
import termios

from support import PROGRAM


class Terminal:
    def __init__(self, *arguments, stdin=None, env=None):
        self.end, theirs = pty.openpty()
        self.settings = termios.tcgetattr(self.end)
        self.process = subprocess.Popen(
            [PROGRAM, *(a if isinstance(a, bytes) else str(a) for a in arguments)],
            stdin=stdin or theirs,
            stdout=theirs,
            stderr=theirs,
            env=os.environ | {"TERM": "xterm", "LC_ALL": "C"} | (env or {}),
            preexec_fn=os.setpgrp,  # as a shell does, so that SIGTSTP can stop it
        )
        os.close(theirs)
        self.unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.end)

    def read(self):
        assert select.select([self.end], [], [], 60)[0], self.unread
        self.unread += os.read(self.end, 4096)

    def expect(self, text):
        """Returns what came before the text."""
        while text.encode() not in self.unread:
            self.read()
        before, self.unread = self.unread.split(text.encode(), 1)
        return before.decode()

    def type(self, keys, *expected):
        """Returns what came before the last of the expected texts."""
        keys, before = keys if isinstance(keys, bytes) else keys.encode(), None
        while keys:
            keys = keys[os.write(self.end, keys[:1024]) :]
        for text in expected:
            before = self.expect(text)
        return before

    def is_as_it_was(self):
        return termios.tcgetattr(self.end) == self.settings


def screen(*arguments, stdin=b"", env=None):
    """All that a command writes to its terminal, which must be valid UTF-8."""
    with Terminal(*arguments, stdin=subprocess.PIPE, env=env) as terminal:
        with terminal.process.stdin as pipe:
            pipe.write(stdin)
        with contextlib.suppress(OSError):  # how a terminal says that the program has left
            while True:
                terminal.read()
        return terminal.unread.decode().replace("\r\n", "\n")
