"""Forks a link probe for each request from sitecustomize.py, out of a process that has already imported torch."""

import json
import os
import runpy
import socket
import sys
import threading

listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
listener.bind(f"\0{sys.argv[1]}")
listener.listen()
print("listening")
while True:
    client, _ = listener.accept()
    if not os.fork():
        break
    client.close()

request, (channel,), _, _ = socket.recv_fds(client, 2**17, 1)
sys.argv, environment = json.loads(request)
os.environ.clear()
os.environ.update(environment)
threading.Thread(target=lambda: client.recv(1) or os._exit(0)).start()
sys.argv[1] = str(channel)
runpy.run_path(sys.argv[0], run_name="__main__")
