"""The benchmark behind `tilestep bench`; docs/benchmarks.md gives the method.

To add a suite, list a function that yields rows in `suites.SUITES`. To add a way of calling tilestep, list it in
`interfaces.INTERFACES`.
"""
