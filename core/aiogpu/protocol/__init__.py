"""What a client, the front and a worker say to each other. docs/wire-format.md describes it for other languages.

`bodies` are the things that are talked about, and the bodies of REST. `messages` carry them over a `channel`.
"""

VERSION = 1
SUBPROTOCOL = f"aiogpu.v{VERSION}"
