from quantui.cli.main import main

raise SystemExit(main())
