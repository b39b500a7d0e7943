"""Encrypts many small records of mixed sizes with AES-128 in counter mode, one job a record.

It shows scheduling, and is not for real secrets: AES by table is not constant-time, and CTR does not authenticate.
"""

import argparse
import asyncio
import secrets
import sys
from pathlib import Path
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

import aiogpu_client
from aiogpu import Job, Kernel, Scheduler, device_count, out

Bytes = NDArray[np.uint8]

KERNEL = Kernel.from_file(Path(__file__).with_suffix(".cu"))
THREADS = 1024  # whatever the record's size, since only jobs of one shape can share a launch


def times_x(b: int) -> int:
    return b << 1 ^ (b >> 7) * 0x11B


def make_sbox() -> list[int]:
    """Each byte's inverse in AES's field, through an affine map. The powers of x + 1 are all the bytes but zero."""
    powers = [1]
    while len(powers) < 255:
        powers.append(powers[-1] ^ times_x(powers[-1]))
    inverses = [powers[-powers.index(b)] if b else 0 for b in range(256)]
    spread = [b ^ b << 1 ^ b << 2 ^ b << 3 ^ b << 4 for b in inverses]
    return [(b ^ b >> 8 ^ 0x63) & 0xFF for b in spread]


def make_tables(key: bytes) -> Bytes:
    """The S-box, and then the eleven round keys of a 16-byte key."""
    sbox, keys, constant = make_sbox(), list(key), 1
    while len(keys) < 11 * 16:
        word = keys[-4:]
        if len(keys) % 16 == 0:
            word = [sbox[word[1]] ^ constant, sbox[word[2]], sbox[word[3]], sbox[word[0]]]
            constant = times_x(constant)
        keys += [a ^ b for a, b in zip(keys[-16:-12], word, strict=True)]
    return np.array(sbox + keys, np.uint8)


def encrypt(scheduler: Any, tables: Any, nonce: int, record: Bytes, counter: int = 0) -> Job:
    """It also decrypts. Under one key, no two records may have the same nonce."""
    size = record.size
    return scheduler.submit(KERNEL, tables, nonce, counter, record, out(size, "uint8"), size, threads=THREADS)


def encrypt_with_cryptography(key: bytes, nonce: int, record: Bytes, counter: int = 0) -> bytes:
    cipher = Cipher(algorithms.AES128(key), modes.CTR(nonce.to_bytes(8) + counter.to_bytes(8))).encryptor()
    return cipher.update(record.tobytes()) + cipher.finalize()


def make_records(count: int) -> list[Bytes]:
    """From 16 bytes to 16 KiB, with as many in each doubling of size."""
    random = np.random.default_rng(0)
    return [random.integers(256, size=int(2**power), dtype=np.uint8) for power in random.uniform(4, 14, count)]


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=10_000 if device_count() else 1000)
    parser.add_argument("--url", help="of an aiogpu server; by default it runs in this process")
    arguments = parser.parse_args()
    key, records = secrets.token_bytes(16), make_records(arguments.records)  # With a new key, nonces can count from 0.

    async with aiogpu_client.connect(arguments.url) if arguments.url else Scheduler() as scheduler:
        tables = await scheduler.upload(make_tables(key))
        results = await asyncio.gather(*(encrypt(scheduler, tables, *each) for each in enumerate(records)))

    for nonce, record in enumerate(records):
        if results[nonce].tobytes() != encrypt_with_cryptography(key, nonce, record):
            sys.exit(f"Record {nonce} differs from cryptography's")
    print(f"Encrypted {len(records):,} records of {sum(map(len, records)):,} bytes in all, equal to cryptography's")


if __name__ == "__main__":
    asyncio.run(main())
