"""aiogpu over HTTP and WebSocket: a front that never touches CUDA, and a worker that it replaces after a fault."""
