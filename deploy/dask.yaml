# The Dask settings that coltile wants. Give them to the scheduler, the workers and the client alike:
# copy this file to /etc/dask/ or ~/.config/dask/, or name it in DASK_CONFIG.

coltile:
  # How long a job waits while the cluster has no running worker. Enough for a container to start again.
  worker-timeout: 120s

distributed:
  scheduler:
    # Every task can safely run again, so a few lost workers need not end a job.
    allowed-failures: 5
    # Queuing is what stops a cluster from reading every partition at once.
    worker-saturation: 1.1

  worker:
    # Dask's own defaults, fixed here because the default `memory` is sized to keep a worker below `spill`.
    memory:
      target: 0.60
      spill: 0.70
      pause: 0.80
      terminate: 0.95

  nanny:
    # Read when a worker process starts. With --no-nanny, export them yourself.
    pre-spawn-environ:
      # Dask counts memory that malloc has freed but kept.
      MALLOC_TRIM_THRESHOLD_: 65536
      # Dask supplies the threads. Arrow would otherwise start one for each core in every worker.
      OMP_NUM_THREADS: 1
