from quantui.cli import main

raise SystemExit(main())
