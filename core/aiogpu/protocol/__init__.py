"""The wire protocol between a client, the front and a worker. docs/wire-format.md describes it for other languages.

`bodies` defines the payloads, which are also the bodies of REST. `messages` carry them over a `channel`.
"""

VERSION = 1
SUBPROTOCOL = f"aiogpu.v{VERSION}"
