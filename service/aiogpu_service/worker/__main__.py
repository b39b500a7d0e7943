"""The entry point of a worker process."""

from aiogpu_service.worker.process import main

main()
