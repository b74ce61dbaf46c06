from lingprobe.cli.main import main

raise SystemExit(main())
