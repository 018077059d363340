import argparse
import sys
from importlib.metadata import version

from ..ops import CommunicationError
from ..ops.loader import BuildError
from . import build, doctor, predict, profile, report
from .run import command as run

SUBCOMMANDS = {
    "run": run,
    "doctor": doctor,
    "build": build,
    "profile": profile,
    "predict": predict,
    "report": report,
}


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="paddle-collective")
    parser.add_argument("--version", action="version", version=version("paddle-collective"))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in SUBCOMMANDS.items():
        text = module.__doc__ or ""
        module.add_arguments(
            commands.add_parser(
                name,
                help=text.splitlines()[0],
                description=text,
                formatter_class=argparse.RawDescriptionHelpFormatter,
            )
        )
    arguments = parser.parse_args(words)
    try:
        SUBCOMMANDS[arguments.command].run(arguments)
    except (ValueError, OSError, BuildError, CommunicationError) as error:
        sys.exit(f"paddle-collective {arguments.command}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
