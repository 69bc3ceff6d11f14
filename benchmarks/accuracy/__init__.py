"""Methods by seeds by tasks: python -m benchmarks.accuracy --help"""
