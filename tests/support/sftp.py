"""An SFTP server on the loopback address, with a dummy password. It needs paramiko."""

import functools
import os
import socket
import threading
from contextlib import contextmanager, suppress

import paramiko


def _answers(method):
    @functools.wraps(method)
    def answering(*args):
        try:
            result = method(*args)
        except OSError as error:
            return paramiko.SFTPServer.convert_errno(error.errno)
        return paramiko.SFTP_OK if result is None else result

    return answering


class _Handle(paramiko.SFTPHandle):
    def stat(self):
        return paramiko.SFTPAttributes.from_stat(os.fstat(self.readfile.fileno()))


class _Files(paramiko.SFTPServerInterface):
    def __init__(self, login):
        self._folder = login.folder

    def _real(self, path):
        return f"{self._folder}{self.canonicalize(path)}"

    @_answers
    def stat(self, path):
        return paramiko.SFTPAttributes.from_stat(os.stat(self._real(path)), os.path.basename(path))

    @_answers
    def list_folder(self, path):
        return [self.stat(f"{path}/{name}") for name in os.listdir(self._real(path))]

    @_answers
    def open(self, path, flags, _):
        handle, mode = _Handle(flags), "wb" if flags & os.O_WRONLY else "rb"
        handle.readfile = handle.writefile = os.fdopen(os.open(self._real(path), flags, 0o600), mode)
        return handle

    @_answers
    def mkdir(self, path, _):
        os.mkdir(self._real(path))

    @_answers
    def rmdir(self, path):
        os.rmdir(self._real(path))

    @_answers
    def remove(self, path):
        os.remove(self._real(path))

    @_answers
    def posix_rename(self, old, new):
        os.replace(self._real(old), self._real(new))


class _Login(paramiko.ServerInterface):
    def __init__(self, folder):
        self.folder = folder

    def check_auth_password(self, username, password):
        return paramiko.AUTH_SUCCESSFUL if password == "testing" else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, number):
        return paramiko.OPEN_SUCCEEDED


@contextmanager
def sftp_server(folder):
    """Yields the URL of the folder, and the storage options that keep the client from looking for keys."""
    key, transports = paramiko.ECDSAKey.generate(), []

    def serve():
        with suppress(OSError):
            while True:
                connection = listener.accept()[0]
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                transports.append(transport := paramiko.Transport(connection))
                transport.add_server_key(key)
                transport.set_subsystem_handler("sftp", paramiko.SFTPServer, _Files)
                transport.start_server(threading.Event(), _Login(folder))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        try:
            url = f"sftp://user:testing@127.0.0.1:{listener.getsockname()[1]}"
            yield url, {"allow_agent": False, "look_for_keys": False}
        finally:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            for transport in transports:
                transport.close()
