from aiogpu_service.worker.process import main

main()
