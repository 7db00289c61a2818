from localmla.worker.child import run

run()
