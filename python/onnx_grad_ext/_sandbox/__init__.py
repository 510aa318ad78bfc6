"""Keeps the runs of a model from changing anything outside the process.

csrc/sandbox does so at the C library. The modules here stop some effects earlier, where a failed
system call would be too late: a file object or a database would have buffered the data already.
"""
