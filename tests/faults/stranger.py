"""A process without the key, which calls whatever listens in the test's own network namespace.

It runs until the file `enough` appears, and then prints what it has reached and heard.
"""

import collections
import contextlib
import itertools
import json
import os
import random
import socket
import struct
import sys
import time
from pathlib import Path

HANDSHAKE, HELLO = b"PDC3", b"QDC3"
CALLS_TO_EACH = 100  # more than a listener keeps


def message(kind, number=0, body=b"", rank=0):
    return struct.pack("<4sIQQQ", kind, len(body), 0, number, rank) + body


REFUSAL = message(HANDSHAKE, 3)


def things_to_say(noise):
    for rank in itertools.cycle(range(3)):
        hello = message(HELLO, rank=rank)
        knock = message(HANDSHAKE, 0, noise.randbytes(80))  # as with any other key
        yield knock + message(HANDSHAKE, 2, noise.randbytes(32)) + hello
        yield struct.pack("<6Q", 48, 1, 0, 0, 8, 0)  # Gloo's, for data that nobody expects
        yield from (hello, noise.randbytes(noise.randrange(300)), knock[:40], b"", b"", b"")


def listeners():
    """The family, address and inode of each. /proc/net/tcp would take too long to read."""
    sock_diag, by_family, dump, done, listening = 4, 20, 0x301, 3, 1 << 10
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, sock_diag) as kernel:
        question = struct.pack("=BBxxI48x", socket.AF_INET, socket.IPPROTO_TCP, listening)
        kernel.send(struct.pack("=IHH8x", 16 + len(question), by_family, dump) + question)
        rows = kernel.recv(1 << 16)
        while (head := struct.unpack_from("=IH", rows))[1] != done:
            port, address = struct.unpack_from("!H2x4s", rows, 20)
            yield socket.AF_INET, (socket.inet_ntoa(address), port), rows[84:88]
            rows = rows[head[0] :] or kernel.recv(1 << 16)
    for row in Path("/proc/net/unix").read_text().splitlines()[1:]:
        _, _, _, flags, _, _, inode, *name = row.split()
        if int(flags, 16) and name and name[0].startswith("@"):
            yield socket.AF_UNIX, "\0" + name[0][1:], inode


def main(namespace):
    assert os.path.samefile("/proc/self/ns/net", f"/run/netns/{namespace}")
    words, calls, held = things_to_say(random.Random(0)), collections.Counter(), []
    reached, heard = set(), set()

    def hang_up(connection):
        with connection, contextlib.suppress(OSError):
            heard.add(connection.recv(1 << 16))

    print("calling", file=sys.stderr, flush=True)
    while not Path("enough").exists():
        due = [each for each in listeners() if calls[each] < CALLS_TO_EACH]
        for listener in due * 10:
            family, address, _ = listener
            calls[listener] += 1
            held.append(connection := socket.socket(family))
            connection.setblocking(False)
            connection.connect_ex(address)
            with contextlib.suppress(OSError):
                connection.send(next(words))
                reached.add(listener)
        while len(held) > 500:
            hang_up(held.pop(0))
        time.sleep(0 if due else 0.0005)
    for connection in held:
        hang_up(connection)
    ports = [address[1] if family == socket.AF_INET else 0 for family, address, _ in reached]
    print(json.dumps({"ports": ports, "heard": [each.hex() for each in heard if each]}))


if __name__ == "__main__":
    main(sys.argv[1])
