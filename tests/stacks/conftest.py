"""These tests need the packages of requirements.txt beside this file on the path. build.sh puts them there."""

import typing

import typing_extensions

vars(typing).setdefault("override", typing_extensions.override)  # all that Megatron-Core needs of Python 3.12
