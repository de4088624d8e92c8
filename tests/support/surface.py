"""Describes the importable and command-line surface, so that a release's can be held to."""

import argparse
import inspect
from unittest.mock import patch

import mlx_lattice
from mlx_lattice.cli import main


def signature(value):
    """[name, kind, default] of each parameter, or None."""
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default).split(" at 0x")[0]]
        for p in parameters
    ]


def described(value):
    found = {"signature": signature(value) if callable(value) else None}
    if inspect.isclass(value):
        ours = [base for base in value.__mro__ if base.__module__.startswith("mlx_lattice")]
        names = {name for base in ours for name in vars(base) if not name.startswith("_")}
        names |= {"__call__"} & {name for base in ours for name in vars(base)}
        members = {name: getattr(value, name, None) for name in sorted(names)}
        found["members"] = {n: signature(m) if callable(m) else None for n, m in members.items()}
        found["bases"] = [
            base.__name__
            for base in value.__mro__[1:]
            if base not in ours or base.__name__ in vars(mlx_lattice.nn)
        ]
    return found


def commands():
    """For each command, each flag's or positional's count, default and choices."""

    def walk(name, parser):
        own = {}
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                for word, child in action.choices.items():
                    yield from walk(f"{name} {word}", child)
            else:
                facts = [action.nargs, repr(action.default), action.required]
                facts.append(list(action.choices or ()))
                own |= dict.fromkeys(action.option_strings or [action.dest], facts)
        yield name, own

    parsers = []

    def catch(parser, *_):
        parsers.append(parser)
        raise SystemExit

    with patch.object(argparse.ArgumentParser, "parse_args", catch):
        try:
            main([])
        except SystemExit:
            return dict(walk("mlx-lattice", parsers[0]))
