"""The fast kernels of the CPU platform, and the compiler that builds those written in C. They run in a worker."""
