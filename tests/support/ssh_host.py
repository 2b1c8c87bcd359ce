"""A real sshd on loopback, with keys, a user and a bare home of its own, behind a line that can be slowed or cut.

As a program, it takes a folder, prints "ready", and obeys each line of its input, such as "cut" or "delay 0.025".
"""

import contextlib
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

BUILD = Path(os.environ.get("GENSCOPE_BUILD", Path(__file__).parents[2] / "build"))
PASSWORD = "it's a $ecret"


class Line:
    """Passes connections on to a port. `delay` is in seconds, each way."""

    def __init__(self, port):
        self.delay, self.is_silent, self.bytes_back = 0.0, False, 0
        self._port, self._ends = port, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                self._ends += [near, far]
                for source, target in ((near, far), (far, near)):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    on_way = queue.SimpleQueue()
                    threading.Thread(target=self._take, args=(source, on_way, source is far), daemon=True).start()
                    threading.Thread(target=self._give, args=(target, on_way), daemon=True).start()

    def _take(self, source, on_way, is_back):
        with contextlib.suppress(OSError):
            while piece := source.recv(1 << 18):
                self.bytes_back += len(piece) * is_back
                on_way.put((time.monotonic() + self.delay, piece))
        on_way.put((0, b""))

    def _give(self, target, on_way):
        with contextlib.suppress(OSError):
            for due, piece in iter(on_way.get, (0, b"")):
                time.sleep(max(due - time.monotonic(), 0))
                if not self.is_silent:
                    target.sendall(piece)
            if not self.is_silent:
                target.shutdown(socket.SHUT_WR)

    def cut(self):
        while self._ends:
            with contextlib.suppress(OSError):
                self._ends.pop().shutdown(socket.SHUT_RDWR)
        self.is_silent = False

    def close(self):
        """Its threads then end, which matters to tests that need to run alone."""
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()


def run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


class SshHost:
    """Its ssh knows "box" by a key, "behind" through a jump, and "stranger" not at all, which takes PASSWORD."""

    def __init__(self, folder):
        self.folder, self.home = Path(folder), Path(folder, "home")
        self.python = self.home / "an env" / "bin" / "python"
        self._furnish()
        for key in ("host_key", "user_key"):
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / key)
        with socket.create_server(("127.0.0.1", 0)) as trial:
            port = trial.getsockname()[1]
        self._start_server(port)
        self.line = Line(port)
        self._configure_client(port)

    def _furnish(self):
        """Its Python has torch and no genscope, and its login prints."""
        (self.home / "bin").mkdir(parents=True)
        run(sys.executable, "-m", "venv", "--without-pip", self.python.parents[1])
        packages = next(self.python.parents[1].glob("lib/*/site-packages"))
        (packages / "torch.pth").write_text("\n".join(each for each in sys.path if each.endswith("-packages")))
        (self.home / ".bashrc").write_text(
            'PATH=$HOME/bin:/usr/bin:/bin; export OMP_NUM_THREADS=1; echo Welcome; printf "\\0\\377 quota: "\n'
        )

    def _start_server(self, port):
        unpacked = BUILD / "sshd"
        helpers = {"SshdSessionPath": "sshd-session", "SshdAuthPath": "sshd-auth"}
        settings = {
            "ListenAddress": f"127.0.0.1:{port}",
            "HostKey": self.folder / "host_key",
            "AuthorizedKeysFile": self.folder / "user_key.pub",
            "Banner": self.folder / "banner",
            "PidFile": "none",
            "StrictModes": "no",
            "PermitRootLogin": "yes",
            **{name: file for name, helper in helpers.items() for file in unpacked.glob(f"usr/lib/openssh/{helper}")},
        }
        (self.folder / "banner").write_text("Authorised use only.\n")
        (self.folder / "sshd_config").write_text("".join(f'{name} "{value}"\n' for name, value in settings.items()))
        # nss_wrapper gives sshd its users, so that the machine's own are left alone.
        hashed = run("perl", "-e", "print crypt($ARGV[0], '$6$salt$')", PASSWORD)
        (self.folder / "passwd").write_text(
            f"tester:{hashed}:{os.getuid()}:{os.getgid()}::{self.home}:/bin/bash\nsshd:*:65534:65534::/:/bin/false\n"
        )
        (self.folder / "group").write_text(f"tester:x:{os.getgid()}:\n")
        if os.getuid() == 0:
            os.makedirs("/run/sshd", 0o755, exist_ok=True)
        environment = {
            "LD_PRELOAD": "libnss_wrapper.so",
            "NSS_WRAPPER_PASSWD": self.folder / "passwd",
            "NSS_WRAPPER_GROUP": self.folder / "group",
        }
        command = [unpacked / "usr/sbin/sshd", "-D", "-E", self.folder / "log", "-f", self.folder / "sshd_config"]
        self._server = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL)
        while "listening" not in ((self.folder / "log").read_text() if (self.folder / "log").exists() else ""):
            assert self._server.poll() is None, (self.folder / "log").read_text()
            time.sleep(0.01)

    def _configure_client(self, port):
        (self.folder / "known_hosts").write_text(f"known {(self.folder / 'host_key.pub').read_text()}")
        (self.folder / "config").write_text(f"""
Host stranger
    HostKeyAlias stranger
    PubkeyAuthentication no
Host behind
    ProxyJump box
    Port {port}
Host *
    HostName 127.0.0.1
    Port {self.line.port}
    User tester
    HostKeyAlias known
    IdentityFile {self.folder}/user_key
    IdentitiesOnly yes
    IdentityAgent none
    UserKnownHostsFile {self.folder}/known_hosts
    GlobalKnownHostsFile /dev/null
""")
        # ssh finds its configuration by the user's entry, and not by HOME.
        (wrapper := self.folder / "bin" / "ssh").parent.mkdir()
        wrapper.write_text(f'#!/bin/sh\nexec /usr/bin/ssh -F "{self.folder}/config" "$@"\n')
        wrapper.chmod(0o755)
        self.path = f"{wrapper.parent}:{os.environ['PATH']}"

    def engine(self, is_there=True):
        (link := self.home / "bin" / "genscope-engine").unlink(missing_ok=True)
        if is_there:
            link.symlink_to(BUILD / "bin" / "genscope-engine")

    def processes(self):
        """The command lines of all that runs as its user."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if f"HOME={self.home}".encode() in (process / "environ").read_bytes().split(b"\0"):
                    found.append((process / "cmdline").read_bytes().replace(b"\0", b" ").decode(errors="replace"))
        return found

    def leftovers(self, seconds=20):
        last = time.monotonic() + float(seconds)
        while self.processes() and time.monotonic() < last:
            time.sleep(0.05)
        return self.processes()

    def close(self):
        self.line.close()
        self._server.terminate()
        self._server.wait()


def main():
    with contextlib.closing(SshHost(sys.argv[1])) as host:
        orders = {
            "cut": host.line.cut,
            "delay": lambda seconds: setattr(host.line, "delay", float(seconds)),
            "engine": lambda word: host.engine(word == "on"),
            "leftovers": host.leftovers,
            "bytes": lambda: host.line.bytes_back,
        }
        print("ready", flush=True)
        for name, *words in map(str.split, sys.stdin):
            print(orders[name](*words), flush=True)


if __name__ == "__main__":
    main()
