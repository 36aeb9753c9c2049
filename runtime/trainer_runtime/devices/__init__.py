"""The executors of a Program: NumPy on the CPU, and the Driver API on a GPU."""
