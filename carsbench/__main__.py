from carsbench.cli import start

start()
