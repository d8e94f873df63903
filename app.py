"""Starts the web app. The same as the `quantui` command."""

from quantui.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
