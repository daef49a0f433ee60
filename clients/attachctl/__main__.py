from attachctl._main import main

raise SystemExit(main())
