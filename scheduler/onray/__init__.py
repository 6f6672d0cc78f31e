"""Ray decides where a job runs, and one process on each node runs all of that node's jobs in threads.

A job's resources are held by a placement group of one bundle, which Ray schedules, shares between drivers and shows to
its autoscaler as it would a task, but which needs no process. Ray retries and restarts nothing.
"""
