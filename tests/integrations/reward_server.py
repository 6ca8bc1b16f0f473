"""Answers `/N` with N random rewards, on the socket that it is given. It dies once, at work."""

import json
import os
import random
import signal
import socket
import sys
from pathlib import Path

listener, served = socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2])
dies_at = None if served.exists() else 10
for number in range(1, sys.maxsize):
    with listener.accept()[0] as connection, connection.makefile("rb") as request:
        head = list(iter(lambda: request.readline().strip(), b""))
        if number == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if head:
            count = int(head[0].split()[1][1:])
            rewards = json.dumps([random.randrange(2**24) / 2**24 for _ in range(count)])
            with served.open("a") as file:
                print(rewards, file=file)
            connection.sendall(f"HTTP/1.0 200 OK\r\n\r\n{rewards}".encode())
