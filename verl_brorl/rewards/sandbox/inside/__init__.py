"""What runs inside a sandbox. It travels as text, so it needs only the standard library of Python 3.9.

    server --forks--> judge --forks, before it reads a job--> spawner --forks--> runner

Only the judge holds tests and expected outputs, and only a runner holds the model's program. A runner cannot read the
judge's memory, signal it or write to its output. It answers in values, which the judge compares. Both run under one
filter of system calls, since a test may run what a program returns.
"""
