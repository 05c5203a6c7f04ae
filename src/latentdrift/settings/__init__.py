"""Every setting, its default and its bounds, as plain dataclasses.

The library takes them as arguments, and the command registers them as its typed configuration. They import no
numerical library, so that `--help` and configuration errors return immediately.
"""
